"""`trtcompile.compile`, for modules and exported programs."""

import contextlib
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

from trtcompile.artifact.choices import Choices
from trtcompile.compiler.job import Job
from trtcompile.errors import TrtCompileError, TrtCompileWarning
from trtcompile.frontend import exported
from trtcompile.frontend.assumptions import Assumptions
from trtcompile.frontend.declaration import Declaration, normalize
from trtcompile.frontend.export import export
from trtcompile.frontend.guards import declared_ranges, guards
from trtcompile.frontend.unlifting import functional_graph
from trtcompile.graph import facts, kinds, origins
from trtcompile.options import Options, pop_inputs
from trtcompile.profiles.symbols import Symbols
from trtcompile.runtime.isolation import prepare_worker
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.placement import Placement
from trtcompile.target.target import Target
from trtcompile.torch_internals import autocast_disabled, pytree
from trtcompile.trials.loop import compile_and_check
from trtcompile.trials.verify import Verifier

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
    return compile_with(Choices(), model, inputs, kwarg_inputs=kwarg_inputs, **options)


def compile_with(
    choices: Choices,
    model: nn.Module | ExportedProgram,
    inputs: Sequence[Any] | None = None,
    /,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> CompiledModule:
    """`compile`, with these forms in place of the default ones."""
    args, kwargs = normalize(pop_inputs(options, inputs), kwarg_inputs)
    settings = Options.parse(options)
    if isinstance(model, ExportedProgram):
        declaration = exported.declaration_for(model, args, kwargs)
        tensors = [*exported.user_inputs(model), *model.state_dict.values()]
    elif isinstance(model, nn.Module):
        declaration = Declaration.for_module(model, args, kwargs)
        examples = (leaf for _, leaf in declaration.variables)
        tensors = list(itertools.chain(model.parameters(), model.buffers(), examples))
    else:
        raise TrtCompileError(
            f"compile() takes an nn.Module or an ExportedProgram, not a {type(model).__name__}."
        )
    placement = Placement(_device(tensors), settings)
    compiled = compile_declared(model, declaration, placement, choices, strict=bool(args or kwargs))
    if settings.dryrun:
        log.warning("%s", compiled.report)  # the lowest level that shows by default
    return compiled


@torch.inference_mode(False)
@torch.no_grad()
def compile_declared(
    model: nn.Module | ExportedProgram,
    declaration: Declaration,
    placement: Placement,
    choices: Choices,
    strict: bool,
) -> CompiledModule:
    """Under `strict`, a guard that excludes part of a profile is an error; else calls check it."""
    table, device, options = declaration.table(), placement.device, placement.options
    target = Target.for_building(device, options.compute_capabilities)
    if not options.dryrun:
        prepare_worker(device, options)  # it starts while this process traces
    if isinstance(model, ExportedProgram):
        program, eager = model, None
        ranges = declared_ranges(program)
    else:
        program = export(model, declaration, table, device)
        eager, ranges = functools.partial(_run_unchanged, model, declaration), []
    # Export leaves the casts of an enclosing autocast out of the graph; a second trace adds them.
    graph = functional_graph(program, retrace=torch.is_autocast_enabled(device.type))
    _warn_if_training(graph)

    traced = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
    symbols = Symbols(table, [getattr(value, "shape", (value,)) for value in traced])
    leaves = [leaf for _, leaf in declaration.variables]
    assumptions = Assumptions(graph, table, symbols, device, target.precision, leaves, eager)
    conditions = assumptions.check(ranges + guards(program), strict)
    for node, reason in assumptions.misshapen.items():
        facts.unknown_shape[node] = reason
    table = dataclasses.replace(table, conditions=(*symbols.ties, *conditions))

    signature = declaration.signature(program.call_spec.out_spec)
    given = zip(graph.find_nodes(op="placeholder"), leaves, strict=True)
    examples = {node.name: leaf for node, leaf in given if isinstance(leaf, torch.Tensor)}
    job = Job(graph, signature, table, symbols, device, options, target, examples)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        with autocast_disabled():
            artifact = compile_and_check(job, choices)
        if options.verify:
            Verifier(job, artifact, eager).check()
    compiled = CompiledModule(artifact, placement)
    log.info("%s", compiled.report)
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
    for node in facts.calls(graph):
        named = facts.arguments(node)
        drops = (
            kinds.is_random(node) and named.keys() & {"train", "dropout_p"} and named.get("p", 1)
        )
        if drops or (named.get("training") and named.get("running_mean") is not None):
            warnings.warn(
                f"The model is in training mode, which changes what {origins.describe(node)} "
                "computes. Call model.eval() before compiling, unless you want that.",
                TrtCompileWarning,
                stacklevel=5,
            )
            return
