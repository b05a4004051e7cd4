"""`Program`: the part of a compiled model that runs in PyTorch and calls the engines."""

import copy
import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx

from trtcompile.artifact import ops  # noqa: F401  (registers operators that a program may call)
from trtcompile.artifact.results import Result
from trtcompile.torch_internals import OperatorBase, OpOverload, schema


class Runnable(Protocol):
    """What a program needs of an engine."""

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]: ...


class Wiring(NamedTuple):
    """A program that only hands values to one engine, and returns some of its outputs."""

    #: For each input of the engine, its index among the program's inputs and state.
    inputs: tuple[int, ...]
    #: For each output of the program, its index among the engine's.
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    #: `forward(engines, profile, *inputs, *state)` returns the flat list of outputs.
    code: fx.GraphModule
    #: The names, in the original model, of the buffers that calls change.
    state: tuple[str, ...]
    #: The indices of the inputs that calls write to.
    mutated_inputs: tuple[int, ...]
    #: Whether a CUDA graph of a whole call would do what the call does.
    capturable: bool
    #: Whether Inductor is to compile the ops between the engines. It needs fixed shapes.
    uses_inductor: bool = False
    #: One for each flat output. None if one is a number read from a tensor, and in format 1.
    results: tuple[Result, ...] | None = None

    def run(self, engines: Sequence[Runnable], profile: int, values: Sequence[Any]) -> list[Any]:
        """`values` are the flat inputs, and then the state."""
        return self.code.forward(engines, profile, *values)

    @property
    def attributes(self) -> dict[str, Any]:
        """Its constants and subgraphs, in the order of their nodes."""
        names = (str(node.target) for node in self.code.graph.find_nodes(op="get_attr"))
        return {name: operator.attrgetter(name)(self.code) for name in names}

    @property
    def is_one_engine(self) -> bool:
        """Whether a call is one engine's, with no torch operator beside it."""
        nodes = self.code.graph.nodes
        has_operators = any(isinstance(node.target, OperatorBase) for node in nodes)
        return sum(engine_called(node) is not None for node in nodes) == 1 and not has_operators

    @property
    def wiring(self) -> Wiring | None:
        if not self.is_one_engine:
            return None
        graph = self.code.graph
        call, (_, operands) = next((x, found) for x in graph.nodes if (found := engine_called(x)))
        inputs = {x: i for i, x in enumerate(graph.find_nodes(op="placeholder")[2:])}
        outputs = {x: x.args[1] for x in call.users if x.target is operator.getitem}
        results: Any = graph.output_node().args[0]
        try:
            return Wiring(tuple(inputs[x] for x in operands), tuple(outputs[x] for x in results))
        except KeyError:
            return None

    @property
    def copied(self) -> list[int]:
        """The indices of the inputs and state that a call overwrites whole, with a copy."""
        graph = self.code.graph
        writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        written = {node.args[0] for node in writes}
        return [i for i, x in enumerate(graph.find_nodes(op="placeholder")[2:]) if x in written]

    @property
    def takes_any_values(self) -> bool:
        """Whether made-up inputs are safe: no PyTorch op would stop the GPU for a bad index."""
        called = (x.target for x in self.code.graph.nodes if isinstance(x.target, OpOverload))
        names = {argument.name for op in called for argument in schema(op).arguments}
        return self.capturable and not names & {"index", "indices", "offsets", "target", "sorter"}

    def moved(self, source: torch.device, target: torch.device) -> "Program":
        return dataclasses.replace(self, code=moved(self.code, source, target))


def moved(code: fx.GraphModule, source: torch.device, target: torch.device) -> fx.GraphModule:
    """With the constants and the `device` arguments that are on `source` on `target`."""

    def rebind(argument: Any) -> Any:
        here = isinstance(argument, torch.device) and argument.type == source.type
        return target if here else argument

    def move(held: Any) -> Any:
        if not isinstance(held, fx.GraphModule):
            return held.to(rebind(held.device)) if torch.is_tensor(held) else held
        graph = copy.deepcopy(held.graph)
        for node in graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), rebind)
        names = [str(node.target) for node in graph.find_nodes(op="get_attr")]
        return fx.GraphModule({n: move(operator.attrgetter(n)(held)) for n in names}, graph)

    return move(code)


class ProgramGraph:
    """The graph of a program under construction, which begins with the engines and the profile."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self._engines, self._profile = map(self.graph.placeholder, ("_engines", "_profile"))

    def call_engine(self, index: int, inputs: Sequence[Any]) -> fx.Node:
        engine = self.graph.call_function(operator.getitem, (self._engines, index))
        return self.graph.call_method(Runnable.run.__name__, (engine, [*inputs], self._profile))


def engine_called(node: Any) -> tuple[int, list[Any]] | None:
    """The index and the inputs of the engine that this node of a program runs, if it runs one."""
    if (node.op, node.target) != ("call_method", Runnable.run.__name__):
        return None
    engine, inputs, _ = node.args
    return engine.args[1], inputs
