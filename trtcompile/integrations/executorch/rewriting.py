"""Exports a compiled model again, as calls of saved models with ExecuTorch's ops between them."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection, export

from trtcompile.artifact.artifact import Artifact, EngineArtifact, Variant
from trtcompile.artifact.format import cpp_support, document
from trtcompile.artifact.program import Program, ProgramGraph, engine_called
from trtcompile.artifact.results import Result
from trtcompile.artifact.signature import Signature
from trtcompile.errors import TrtCompileError
from trtcompile.profiles import formula
from trtcompile.profiles.table import Shapes, is_static
from trtcompile.runtime import traced
from trtcompile.runtime.saving import encoded
from trtcompile.torch_internals import pytree


def with_calls(program: ExportedProgram, artifact: Artifact) -> ExportedProgram:
    """It is called like `program`. A model that C++ can run is one call, and holds its buffers."""
    if artifact.device.type != "cpu":
        raise TrtCompileError("ExecuTorch takes a program on the CPU. Export the model there.")
    interface = traced.interface(artifact.table, artifact.variants, artifact.device)
    obstacles = cpp_support.needs_torch(document.encode(artifact)[0])
    body: nn.Module
    if interface and "w" not in interface.kinds and not obstacles and artifact.engines:
        body = _Call(artifact, interface._replace(layouts=()))
    elif len(artifact.variants) == 1:
        body = _Split(artifact)
    else:
        problem = f"run {obstacles[0]}" if obstacles else "write to an input or return a number"
        raise TrtCompileError(
            "The model needs several programs for its shapes, so it must be one delegate, but "
            f"that cannot {problem}. Export it for fewer shapes, or compile it without tuning."
        )
    args, kwargs = _examples(program)
    shapes = ShapesCollection()
    for spec, x in zip(
        artifact.table.inputs, artifact.signature.flatten(args, kwargs), strict=True
    ):
        if not spec.dtype:
            raise TrtCompileError(f"Input {spec.name!r} is an int. Pass it as a 0-d tensor.")
        shapes[x] = {
            axis: Dim.AUTO(min=min(r.min for r in ranges), max=max(r.max for r in ranges))
            for axis, ranges in enumerate(zip(*spec.ranges, strict=True))
            if not is_static(ranges)
        }
    return export(_Root(artifact.signature, body), args, kwargs, dynamic_shapes=shapes)


class _Root(nn.Module):
    def __init__(self, signature: Signature, body: nn.Module) -> None:
        super().__init__()
        self.signature, self.body = signature, body

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.signature.unflatten(self.body(self.signature.flatten(args, kwargs)))


class _Call(nn.Module):
    def __init__(self, artifact: Artifact, interface: traced.Interface) -> None:
        super().__init__()
        self.interface = interface
        self.file = torch.frombuffer(encoded(artifact), dtype=torch.uint8)

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        dense = [x.contiguous() if torch.is_tensor(x) else x for x in inputs]
        kinds, results, *_ = self.interface
        return traced.emit_call(("", self.file, self.interface.text), kinds, results, dense)


class _EngineCall(_Call):
    """The sizes of an engine's results follow from the model's inputs, so they are passed along."""

    def __init__(self, whole: Artifact, engine: EngineArtifact, results: Sequence[Result]) -> None:
        sizes = [size for result in results for size in result.shape if isinstance(size, tuple)]
        specs, passed = engine.spec.table.inputs, list(dict.fromkeys(sizes))
        places = {size: ("size", len(specs) + i, 0) for i, size in enumerate(passed)}
        own = tuple(Result(x.dtype, tuple(places.get(n, n) for n in x.shape)) for x in results)
        kinds = "".join("t" if spec.dtype else "i" for spec in specs) + "i" * len(passed)
        super().__init__(_alone(whole, engine), traced.Interface(kinds, own, (), "cpu"))
        self.sizes = passed


@dataclasses.dataclass
class _Traced:
    """A `Runnable` that records its call."""

    call: _EngineCall
    engine: EngineArtifact
    model_shapes: Sequence[Any]

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        sizes = [formula.evaluate(size, self.model_shapes) for size in self.call.sizes]
        outputs = zip(self.engine.spec.outputs, self.call([*inputs, *sizes]), strict=True)
        return [x if out.updates is None else inputs[out.updates].copy_(x) for out, x in outputs]


class _Split(nn.Module):
    """The compiled program, whose ops and buffers become ExecuTorch's."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__()
        self.code, self.engines = artifact.program.code, artifact.engines
        nodes = filter(engine_called, self.code.graph.nodes)
        self.calls = nn.ModuleList(
            _EngineCall(artifact, engine, node.meta["results"])
            for engine, node in zip(artifact.engines, nodes, strict=True)
        )
        self.names = [name.replace(".", "_") + "_" for name in artifact.program.state]
        for ours, theirs in zip(self.names, artifact.program.state, strict=True):
            self.register_buffer(ours, artifact.state[theirs].clone())

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        shapes, calls = [x.shape for x in inputs], list[Any](self.calls)
        engines = [_Traced(*pair, shapes) for pair in zip(calls, self.engines, strict=True)]
        return self.code.forward(engines, 0, *inputs, *map(self.get_buffer, self.names))


def _alone(whole: Artifact, engine: EngineArtifact) -> Artifact:
    """A model that is only this engine. It returns a copy of what the engine updates in place."""
    spec, program = engine.spec, ProgramGraph()
    table, graph = spec.table, program.graph
    inputs = [graph.placeholder(f"input_{i}") for i in range(len(table.inputs))]
    for index in (out.updates for out in spec.outputs if out.updates is not None):
        inputs[index] = graph.call_function(torch.ops.aten.clone.default, (inputs[index],))
    called, count = program.call_engine(0, inputs), len(spec.outputs)
    graph.output([graph.call_function(operator.getitem, (called, i)) for i in range(count)])
    code = Program(fx.GraphModule({}, graph), (), (), capturable=True)
    profiles = tuple(range(len(table.names)))
    prepared = tuple(Shapes(i, tuple(table.corner(i, "opt"))) for i in profiles)
    names, leaf = tuple(x.name for x in table.inputs), pytree.tree_structure(0)
    return dataclasses.replace(
        whole,
        signature=Signature(
            names, dict.fromkeys(names, leaf), {}, {}, pytree.tree_structure([0] * count)
        ),
        table=table,
        variants=(Variant(profiles, table, code, (engine,), prepared),),
        state={},
    )


def _examples(program: ExportedProgram) -> Any:
    """Arguments of the shapes that it was traced with."""
    names = [x.arg.name for x in program.graph_signature.input_specs if x.kind.name == "USER_INPUT"]
    traced_values = {x.name: x.meta["val"] for x in program.graph.find_nodes(op="placeholder")}

    def example(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        shape = [size if isinstance(size, int) else size.node.hint for size in value.shape]
        return torch.zeros(shape, dtype=value.dtype)

    leaves = [example(traced_values[name]) for name in names]
    return pytree.tree_unflatten(leaves, program.call_spec.in_spec)
