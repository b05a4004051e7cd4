"""`trtcompile.compile`, for modules, functions and exported programs."""

import contextlib
import dataclasses
import gc
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.export import ExportedProgram

from trtcompile import aliases
from trtcompile.artifact.artifact import Artifact
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.signature import Signature
from trtcompile.artifact.variants import Part, joined
from trtcompile.compiler.job import Job
from trtcompile.compiler.refit_support import check_refit_support
from trtcompile.errors import TrtCompileError
from trtcompile.frontend import diagnostics, exported
from trtcompile.frontend.branches import Branch, Tracer
from trtcompile.frontend.callables import as_model
from trtcompile.frontend.declaration import Declaration, normalize
from trtcompile.frontend.export import Untraceable
from trtcompile.frontend.original import Original
from trtcompile.frontend.stand_in import plain_attributes
from trtcompile.frontend.weight_names import name_weights
from trtcompile.graph import facts
from trtcompile.lowering.quantization.rounding import is_within
from trtcompile.options import Options
from trtcompile.runtime.isolation import prepare_worker
from trtcompile.runtime.memory import release_device_memory
from trtcompile.runtime.method import CompiledMethod
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.placement import Placement
from trtcompile.target.target import Target
from trtcompile.torch_internals import (
    autocast_disabled,
    pytree,
    resetting_mode_flags,
    tracing_alone,
)
from trtcompile.trials.calibration import calibrate, flat_calls
from trtcompile.trials.loop import compile_and_check
from trtcompile.trials.verify import Verifier

log = logging.getLogger(__name__)


def compile(
    model: Callable[..., Any] | ExportedProgram,
    inputs: Sequence[Any] | None = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> CompiledModule:
    """Compiles a model to TensorRT engines, and returns a module that is called like it.

    `inputs` and `kwarg_inputs` mirror a call of the model, with an `Input` or an example tensor
    for each tensor. An `ExportedProgram` needs neither if its dynamic axes are bounded.
    """
    if aliases.pop_is_lazy(options):
        given = {"inputs": aliases.pop_inputs(options, inputs), "kwarg_inputs": kwarg_inputs}
        options |= pytree.tree_map_only(torch.Tensor, lambda _: None, given)
        return torch.compile(model, backend="trtcompile", options=options)  # type: ignore
    compiled = compile_with(Choices(), model, inputs, kwarg_inputs=kwarg_inputs, **options)
    if isinstance(getattr(model, "__self__", None), nn.Module):
        return cast(CompiledModule, CompiledMethod(compiled))
    return compiled


def compile_with(
    choices: Choices,
    model: Callable[..., Any] | ExportedProgram,
    inputs: Sequence[Any] | None = None,
    /,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> CompiledModule:
    """`compile`, with these forms in place of the default ones."""
    args, kwargs = normalize(aliases.pop_inputs(options, inputs), kwarg_inputs)
    model, strict = as_model(model), True
    if isinstance(model, ExportedProgram):
        declaration, strict = exported.declaration_for(model, args, kwargs)
        tensors = [*exported.user_inputs(model), *model.state_dict.values()]
    else:
        declaration = Declaration.for_module(model, args, kwargs)
        examples = (leaf for _, leaf in declaration.variables)
        tensors = list(itertools.chain(model.parameters(), model.buffers(), examples))
    device = _device(tensors)
    aliases.drop_device(options, device)
    calls = options.pop("calibration_calls", None)  # the artifact keeps the options, but not these
    settings = Options.parse(options)
    placement = Placement(device, settings)
    _check_quantization(model, settings, calls)
    compiled = compile_declared(model, declaration, placement, choices, strict, calls)
    if isinstance(model, nn.Module):
        compiled.stand_in_for(plain_attributes(model))
    if settings.dryrun:
        log.warning("%s", compiled.report)  # the lowest level that shows by default
    elif not compiled.engines:
        diagnostics.warn_of_no_engine(compiled.report)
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
    calibration_calls: Any = None,
) -> CompiledModule:
    """With `strict`, every branch on a size is compiled. Without, calls that take another raise."""
    artifact = _artifact(model, declaration, placement, choices, strict, calibration_calls)
    # Torch's allocator would put each of the module's buffers in a large block left from compiling,
    # which it then could not return to the driver. So return those blocks first. The FX graphs
    # keep joined and quantized weights in them, and being cyclic, die only in a collection.
    if artifact.state:
        gc.collect()
        release_device_memory(placement.device)
    compiled = CompiledModule(artifact, placement)
    log.info("%s", compiled.report)
    return compiled


def _artifact(
    model: nn.Module | ExportedProgram,
    declaration: Declaration,
    placement: Placement,
    choices: Choices,
    strict: bool,
    calibration_calls: Any,
) -> Artifact:
    table, device, options = declaration.table(), placement.device, placement.options
    whole = declaration.region(table)
    target = checked_target(placement)
    if not options.dryrun:
        prepare_worker(device, options)  # it starts while this process traces
    eager = Original(model, declaration, device) if isinstance(model, nn.Module) else None
    tracer = Tracer(model, declaration, table, device, target.precision, eager, strict)
    with tracing_alone():
        try:
            branches = tracer.branches(whole)
        except Untraceable as error:
            if eager and strict:
                error.args = (f"{error}{diagnostics.traceable_submodules(eager, whole)}",)
            raise
        diagnostics.warn_if_training(branches[0].graph)
        if eager:
            diagnostics.warn_of_lost_state(eager, branches)
        signature = _signature(declaration, branches, eager)

    parts, calls, weights = [], [], None
    leaves = [leaf for _, leaf in declaration.variables]
    if options.refittable:
        weights = name_weights([branch.graph for branch in branches], model)
    if options.activation_dtype:
        calls = flat_calls(calibration_calls, leaves, signature, table, device)
    for index, (graph, region, _, _, reason) in enumerate(branches):
        given = zip(graph.find_nodes(op="placeholder"), leaves, strict=True)
        examples = {node.name: x for node, x in given if isinstance(x, torch.Tensor)}
        own = options
        if index and options.debug_dir:
            own = dataclasses.replace(own, debug_dir=Path(options.debug_dir, f"trace_{index}"))
        job = Job(graph, signature, region.table, region.symbols, device, own, target, examples)
        if eager:
            job = dataclasses.replace(job, strides=eager.strides(region, facts.state_names(graph)))
        calibrate(job, calls)
        parts.append(Part(_build(job, choices, eager), region.profiles, reason))
    served = whole if len(branches) > 1 else branches[0].region
    artifact = joined(dataclasses.replace(table, conditions=served.table.conditions), parts)
    return dataclasses.replace(artifact, weights=weights)


def checked_target(placement: Placement) -> Target:
    """Raises if it cannot do what the options ask."""
    device, options = placement.device, placement.options
    target = Target.for_building(device, options.compute_capabilities)
    target.check_types([options.weight_dtype], device, "The options ask for")
    if options.refittable and placement.runtime != "reference" and not options.dryrun:
        check_refit_support(device, target.compute_capabilities)
    return target


def _signature(
    declaration: Declaration, branches: Sequence[Branch], eager: Original | None
) -> Signature:
    """With the original at hand, it also accepts the keywords that make no difference."""
    first = branches[0]
    if not eager:
        return declaration.signature(first.output, {})
    state = [name for branch in branches for name in facts.state_names(branch.graph)]
    signature = declaration.signature(first.output, eager.neutral_keywords(first.region, state))
    return dataclasses.replace(signature, unread=eager.unread_parameters(first.region, state))


def _build(job: Job, choices: Choices, eager: Original | None) -> Artifact:
    with torch.cuda.device(job.device) if job.device.type == "cuda" else contextlib.nullcontext():
        with autocast_disabled():
            artifact = compile_and_check(job, choices)
        if job.options.verify:
            Verifier(job, artifact, eager).check()
    return artifact


def _check_quantization(model: nn.Module | ExportedProgram, options: Options, calls: Any) -> None:
    if calls is not None and not options.activation_dtype:
        raise TrtCompileError("calibration_calls are for activation_dtype. Set that, or drop them.")
    if not options.unquantized_modules:
        return
    paths = [name for name, _ in model.named_parameters()]
    if isinstance(model, nn.Module):
        paths = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for name in options.unquantized_modules:
        if not any(is_within(path, [name]) for path in paths):
            raise TrtCompileError(
                f"unquantized_modules holds {name!r}, but no module has that name. Write the end "
                f"of a name from named_modules(), such as {(paths or ['lm_head'])[-1]!r}."
            )


def _device(values: Sequence[Any]) -> torch.device:
    """Where the model's tensors are. Some may be on the CPU beside those on a GPU."""
    devices = {x.device for x in values if isinstance(x, torch.Tensor)}
    if len(accelerators := devices - {torch.device("cpu")}) > 1:
        found = " and ".join(sorted(map(str, accelerators)))
        raise TrtCompileError(f"The model and its inputs are on {found}. Put them on one device.")
    default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return next(iter(accelerators or devices), default)
