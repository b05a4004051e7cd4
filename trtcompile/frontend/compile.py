"""`trtcompile.compile`, for modules and exported programs."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import operator
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trtcompile.artifact.choices import Choices
from trtcompile.artifact.variants import Part, joined
from trtcompile.compiler.job import Job
from trtcompile.errors import TrtCompileError, TrtCompileWarning
from trtcompile.frontend import exported
from trtcompile.frontend.declaration import Declaration, normalize
from trtcompile.frontend.pieces import Tracer
from trtcompile.frontend.replica import cloned, replica
from trtcompile.graph import facts, kinds, origins
from trtcompile.options import Options, pop_inputs
from trtcompile.runtime.isolation import prepare_worker
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.placement import Placement
from trtcompile.target.target import Target
from trtcompile.torch_internals import (
    autocast_disabled,
    pytree,
    resetting_mode_flags,
    tracing_alone,
)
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
@resetting_mode_flags()
def compile_declared(
    model: nn.Module | ExportedProgram,
    declaration: Declaration,
    placement: Placement,
    choices: Choices,
    strict: bool,
) -> CompiledModule:
    """Under `strict`, each branch within the profiles is served. Else calls check the guards."""
    table, device, options = declaration.table(), placement.device, placement.options
    whole = declaration.region(table)
    target = Target.for_building(device, options.compute_capabilities)
    if not options.dryrun:
        prepare_worker(device, options)  # it starts while this process traces
    eager = None
    if isinstance(model, nn.Module):
        eager = functools.partial(_run_unchanged, model, declaration)
    with tracing_alone():
        pieces = Tracer(model, declaration, table, device, target.precision, eager, strict).pieces(
            whole
        )
    _warn_if_training(pieces[0].graph)

    signature, parts = declaration.signature(pieces[0].output), []
    for index, (graph, region, _, reason) in enumerate(pieces):
        given = zip(graph.find_nodes(op="placeholder"), declaration.variables, strict=True)
        examples = {node.name: x for node, (_, x) in given if isinstance(x, torch.Tensor)}
        own = options
        if index and options.debug_dir:
            own = dataclasses.replace(own, debug_dir=Path(options.debug_dir, f"trace_{index}"))
        job = Job(graph, signature, region.table, region.symbols, device, own, target, examples)
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            with autocast_disabled():
                artifact = compile_and_check(job, choices)
            if options.verify:
                Verifier(job, artifact, eager).check()
        parts.append(Part(artifact, region.profiles, reason))
    conditions = (whole if pieces[1:] else pieces[0].region).table.conditions
    artifact = joined(dataclasses.replace(table, conditions=conditions), parts)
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
    """Calls a replica of the model, which shares only the parameters that are not `changing`."""
    written = {id(operator.attrgetter(name)(model)) for name in changing}

    def replace(x: torch.Tensor) -> torch.Tensor:
        return x if isinstance(x, nn.Parameter) and id(x) not in written else cloned(x)

    args, kwargs = declaration.call(inputs)
    with replica(model, replace) as copied:
        outputs = pytree.tree_leaves(copied(*args, **kwargs))
        return [*outputs, *(operator.attrgetter(name)(copied) for name in changing)]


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
                stacklevel=6,
            )
            return
