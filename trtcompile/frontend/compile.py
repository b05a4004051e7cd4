"""`trtcompile.compile`, for modules and exported programs."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from trtcompile.errors import TrtCompileError, TrtCompileWarning
from trtcompile.frontend import program as programs
from trtcompile.frontend.assumptions import Assumptions
from trtcompile.frontend.declaration import Declaration, normalize
from trtcompile.frontend.export import export
from trtcompile.frontend.pipeline import compile_graph
from trtcompile.frontend.verify import Verifier
from trtcompile.lowering import nodes
from trtcompile.options import Options, pop_inputs
from trtcompile.profiles.symbols import Symbols
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.placement import Placement

log = logging.getLogger(__name__)


def compile(
    model: nn.Module | ExportedProgram,
    inputs: Sequence[Any] | None = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> CompiledModule:
    """Compiles a model to TensorRT engines, and returns a module that is called like it.

    `inputs` and `kwarg_inputs` mirror a call of the model, with an `Input` or an example tensor
    for each tensor. An `ExportedProgram` needs neither if its dynamic axes are bounded.
    """
    args, kwargs = normalize(pop_inputs(options, inputs), kwarg_inputs)
    settings = Options.parse(options)
    if isinstance(model, ExportedProgram):
        declaration = programs.declaration_for(model, args, kwargs)
        tensors = [*programs.user_inputs(model), *model.state_dict.values()]
    elif isinstance(model, nn.Module):
        declaration = Declaration.for_module(model, args, kwargs)
        examples = (leaf for _, leaf in declaration.variables)
        tensors = list(itertools.chain(model.parameters(), model.buffers(), examples))
    else:
        raise TrtCompileError(
            f"compile() takes an nn.Module or an ExportedProgram, not a {type(model).__name__}."
        )
    placement = Placement(_device(tensors), settings)
    compiled = compile_declared(model, declaration, placement, strict=bool(args or kwargs))
    if settings.dryrun:
        log.warning("%s", compiled.report)  # the lowest level that shows by default
    return compiled


@torch.inference_mode(False)
@torch.no_grad()
def compile_declared(
    model: nn.Module | ExportedProgram,
    declaration: Declaration,
    placement: Placement,
    strict: bool,
) -> CompiledModule:
    """Under `strict`, a guard that excludes part of a profile is an error; else calls check it."""
    table, device = declaration.table(), placement.device
    if isinstance(model, ExportedProgram):
        program, eager = model, None
        guards = programs.declared_ranges(program)
    else:
        program = export(model, declaration, table, device)
        eager, guards = functools.partial(_run_unchanged, model, declaration), []
    # Export leaves the casts of an enclosing autocast out of the graph; a second trace adds them.
    graph = programs.functional_graph(program, retrace=torch.is_autocast_enabled(device.type))
    _warn_if_training(graph)

    traced = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
    symbols = Symbols(table, [getattr(value, "shape", (value,)) for value in traced])
    leaves = [leaf for _, leaf in declaration.variables]
    assumptions = Assumptions(graph, table, symbols, device, leaves, eager)
    conditions = assumptions.check(guards + programs.guards(program), strict)
    table = dataclasses.replace(table, conditions=(*symbols.ties, *conditions))

    signature = declaration.signature(program.call_spec.out_spec)
    before = copy.deepcopy(graph) if placement.options.verify else None
    # TensorRT builds for the current GPU.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        with torch._C._DisableAutocast():
            compiled, stages = compile_graph(graph, signature, table, symbols, placement)
        if before is not None:
            Verifier(compiled, before, graph, stages, symbols, leaves, eager).check()
    return compiled


def _device(values: Sequence[Any]) -> torch.device:
    """Where the model's tensors are. Some may be on the CPU beside those on a GPU."""
    devices = {x.device for x in values if isinstance(x, torch.Tensor)}
    if len(accelerators := devices - {torch.device("cpu")}) > 1:
        found = " and ".join(sorted(map(str, accelerators)))
        raise TrtCompileError(f"The model and its inputs are on {found}. Put them on one device.")
    default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return next(iter(accelerators or devices), default)


def _run_unchanged(
    model: nn.Module, declaration: Declaration, inputs: Sequence[Any], changing: Sequence[str]
) -> list[Any]:
    """Calls the model on copies of its buffers, and puts back any attribute that the call sets."""
    state = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for name in changing:
        owner, _, leaf = name.rpartition(".")
        state.setdefault(name, getattr(model.get_submodule(owner), leaf).detach().clone())
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    try:
        outputs = torch.func.functional_call(model, state, *declaration.call(inputs))
    finally:
        for module, saved in attributes:
            vars(module).clear()
            vars(module).update(saved)
    return [*pytree.tree_leaves(outputs), *(state[name] for name in changing)]


def _warn_if_training(graph: fx.Graph) -> None:
    for node in nodes.calls(graph):
        named = nodes.arguments(node)
        drops = (
            nodes.is_random(node) and named.keys() & {"train", "dropout_p"} and named.get("p", 1)
        )
        if drops or (named.get("training") and named.get("running_mean") is not None):
            warnings.warn(
                f"The model is in training mode, which changes what {nodes.describe(node)} "
                "computes. Call model.eval() before compiling, unless you want that.",
                TrtCompileWarning,
                stacklevel=4,
            )
            return
