"""The PyTorch side of a model as a list of steps, and back.

FX turns a graph into Python source. So a loaded graph takes no name from the file: its values are
numbered, its callables are looked up, and its keywords are checked to be identifiers.
"""

import keyword
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.format import values
from trtcompile.artifact.format.container import Part, index, tensor_bytes, typed
from trtcompile.artifact.program import ProgramGraph, engine_called
from trtcompile.errors import TrtCompileError
from trtcompile.torch_internals import HigherOrderOperator, OpOverload, schema

_FUNCTION_NAMES = {function: name for name, function in values.FUNCTIONS.items()}


class Writer:
    """Collects in `parts` the bytes that what it returns refers to."""

    def __init__(self, device: torch.device) -> None:
        self.parts: list[Part] = []
        self._device = device

    def part(self, data: Part) -> int:
        self.parts.append(data)
        return len(self.parts) - 1

    def tensor(self, x: torch.Tensor) -> dict[str, Any]:
        plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided
        if not plain or x.is_quantized or x.is_nested or x.is_meta:
            raise values.unsavable(f"a {type(x).__name__} of {x.layout} {x.dtype} on {x.device}")
        order = list(range(x.ndim))
        if not x.is_contiguous():
            order.sort(key=x.stride().__getitem__, reverse=True)
        return {
            "dtype": values.enum_name(x.dtype),
            "shape": list(x.shape),
            "order": order,
            "device": self._device_name(x.device),
            "part": self.part(tensor_bytes(x.permute(order))),
        }

    def graph(self, module: fx.GraphModule, *, is_program: bool = False) -> dict[str, Any]:
        inputs = module.graph.find_nodes(op="placeholder")
        # A file cannot refer to the first two parameters of a program: engines and profile.
        hidden, inputs = (inputs[:2], inputs[2:]) if is_program else ([], inputs)
        numbers = {node: number for number, node in enumerate(inputs)}

        def special(value: Any) -> Any:
            if isinstance(value, fx.Node):
                return {"value": numbers[value]}
            if isinstance(value, torch.device):
                return {"device": self._device_name(value)}
            if isinstance(value, OpOverload | HigherOrderOperator):
                return {"operator": values.operator_name(value)}
            raise values.unsavable(f"a {type(value).__name__} as the argument of an op")

        steps = []
        for node in module.graph.nodes:
            picks_engine = hidden and hidden[0] in node.all_input_nodes
            if node.op not in ("placeholder", "output") and not picks_engine:
                step, args = self._step(module, node)
                if args is not None:
                    step["args"] = values.encode(list(args), special)
                if node.kwargs:
                    step["kwargs"] = {k: values.encode(v, special) for k, v in node.kwargs.items()}
                steps.append(step)
                numbers[node] = len(numbers)
        output = values.encode(module.graph.output_node().args[0], special)
        return {"inputs": len(inputs), "steps": steps, "output": output}

    def _step(self, module: fx.GraphModule, node: Any) -> tuple[dict[str, Any], Any]:
        if called := engine_called(node):
            return {"kind": "engine", "engine": called[0]}, called[1]
        match node.op, node.target:
            case "get_attr", name:
                held = operator.attrgetter(name)(module)
                if isinstance(held, fx.GraphModule):
                    return {"kind": "graph", "graph": self.graph(held)}, None
                if isinstance(held, torch.Tensor):
                    return {"kind": "constant", "tensor": self.tensor(held)}, None
                raise values.unsavable(f"a {type(held).__name__}")
            case "call_method", "size":
                return {"kind": "size"}, node.args
            case "call_function", OpOverload() | HigherOrderOperator() as op:
                return {"kind": "operator", "name": values.operator_name(op)}, node.args
            case "call_function", function if function in _FUNCTION_NAMES:
                return {"kind": "function", "name": _FUNCTION_NAMES[function]}, node.args
        raise values.unsavable(f"a call of {getattr(node.target, '__name__', node.target)}")

    def _device_name(self, device: torch.device) -> str:
        if device.type == self._device.type and device.index in (None, self._device.index):
            return "model"
        if device.type not in ("cpu", "meta"):
            raise values.unsavable(f"a reference to a second device, {device}")
        return device.type


class Reader:
    """Puts on `device` what was on the saved model's own."""

    def __init__(self, parts: Sequence[bytes], device: torch.device) -> None:
        self._parts, self._unread = parts, set(range(len(parts)))
        self._devices = {"model": device} | {name: torch.device(name) for name in ("cpu", "meta")}

    def part(self, number: Any) -> bytes:
        if index(number, len(self._parts)) not in self._unread:  # bounds memory by the file's size
            raise ValueError(f"part {number} is used twice")
        self._unread.remove(number)
        return self._parts[number]

    def tensor(self, data: Any) -> torch.Tensor:
        dtype, raw = values.enum(data["dtype"], torch.dtype), self.part(data["part"])
        shape = [index(size, 2**63) for size in typed(data["shape"], list)]
        order = [index(axis, len(shape)) for axis in typed(data["order"], list)]
        spanned = math.prod(filter(None, shape)) * dtype.itemsize
        if len(raw) != spanned * all(shape) or spanned >= 2**63:
            raise ValueError(f"{len(raw)} bytes are no {dtype} tensor of shape {shape}")
        if sorted(order) != list(range(len(shape))) or str(dtype).startswith("torch.q"):
            raise ValueError(f"there is no {dtype} tensor of shape {shape} in the order {order}")
        stored = torch.empty([shape[axis] for axis in order], dtype=dtype, device="cpu")
        if raw:
            tensor_bytes(stored)[:] = raw
        tensor = stored.permute([order.index(axis) for axis in range(len(shape))])
        return tensor.to(self._devices[data["device"]])

    def graph(self, data: Any, arities: Sequence[int] | None = None) -> fx.GraphModule:
        """A subgraph; or, given how many inputs each engine takes, the program."""
        program = ProgramGraph()
        graph = fx.Graph() if arities is None else program.graph
        made = [graph.placeholder(f"input_{i}") for i in range(index(data["inputs"], 2**16))]
        attributes: dict[str, Any] = {}

        def special(tag: str, content: Any) -> Any:
            match tag:
                case "value":
                    return made[index(content, len(made))]
                case "device":
                    return self._devices[content]
                case "operator":
                    return values.find_operator(content)
            raise ValueError(f"{tag!r} is no kind of value")

        for step in typed(data["steps"], list):
            args = tuple(values.decode(typed(step.get("args", []), list), special))
            match kind := step["kind"]:
                case "constant" | "graph":
                    name = f"{kind}_{len(made)}"
                    attributes[name] = (
                        self.graph(step["graph"])
                        if kind == "graph"
                        else self.tensor(step["tensor"])
                    )
                    node = graph.create_node("get_attr", name)
                case "engine" if arities is not None:
                    if len(args) != arities[number := index(step["engine"], len(arities))]:
                        raise ValueError(f"engine {number} is given {len(args)} inputs")
                    node = program.call_engine(number, args)
                case "size":
                    tensor, axis = args
                    node = graph.call_method("size", (typed(tensor, fx.Node), typed(axis, int)))
                case "function":
                    if step["name"] not in values.FUNCTIONS:
                        raise ValueError(f"it names {step['name']!r}, which is no size arithmetic")
                    node = graph.call_function(values.FUNCTIONS[step["name"]], args)
                case "operator":
                    op, given = values.find_operator(step["name"]), step.get("kwargs", {})
                    kwargs = {key: values.decode(value, special) for key, value in given.items()}
                    _check_call(op, args, kwargs)
                    node = graph.call_function(op, args, kwargs)
                case _:
                    raise ValueError(f"{kind!r} is no kind of step here")
            made.append(node)
        graph.output(values.decode(data["output"], special))
        try:
            return fx.GraphModule(attributes, graph)
        except (AssertionError, SyntaxError) as error:
            raise ValueError(f"its steps make no program: {error}") from error


def _check_call(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    for key in kwargs:
        if not (key.isascii() and key.isidentifier()) or keyword.iskeyword(key):
            raise ValueError(f"{key!r} is no keyword")
    if isinstance(op, OpOverload):
        names = [parameter.name for parameter in schema(op).arguments]
        if len(args) > len(names) or not kwargs.keys() <= set(names):
            raise TrtCompileError(
                f"The saved model calls {op.name()} with {len(args)} arguments and the keywords "
                f"{list(kwargs)}, but here it is {schema(op)}. Load it with the version of that "
                "operator that it was compiled with, or compile it again."
            )
