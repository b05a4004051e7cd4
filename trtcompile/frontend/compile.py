"""`trtcompile.compile`, for modules, functions and exported programs."""

import contextlib
import dataclasses
import itertools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trtcompile import aliases
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.variants import Part, joined
from trtcompile.compiler.job import Job
from trtcompile.compiler.refit_support import check_refit_support
from trtcompile.errors import TrtCompileError, TrtCompileWarning
from trtcompile.frontend import exported
from trtcompile.frontend.callables import as_model
from trtcompile.frontend.declaration import Declaration, normalize
from trtcompile.frontend.export import Untraceable, export
from trtcompile.frontend.original import Original
from trtcompile.frontend.pieces import Piece, Tracer
from trtcompile.frontend.recording import declared, outermost, record
from trtcompile.frontend.stand_in import plain_attributes
from trtcompile.frontend.weight_names import name_weights
from trtcompile.graph import facts, kinds, origins
from trtcompile.lowering.quantization.rounding import is_within
from trtcompile.options import Options
from trtcompile.profiles.region import Region
from trtcompile.runtime.isolation import prepare_worker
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

#: For the message of a failed export. Each costs an export of its own.
_MAX_PARTS_TRIED = 16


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
    aliases.drop_device(options, device := _device(tensors))
    calls = options.pop("calibration_calls", None)  # the artifact keeps the options, but not these
    placement = Placement(device, settings := Options.parse(options))
    _check_quantization(model, settings, calls)
    compiled = compile_declared(model, declaration, placement, choices, strict, calls)
    if isinstance(model, nn.Module):
        compiled.stand_in_for(plain_attributes(model))
    if settings.dryrun:
        log.warning("%s", compiled.report)  # the lowest level that shows by default
    elif not compiled.engines:
        reasons = dict.fromkeys(f"\n- {x.op}: {x.reason}" for x in compiled.report.fallbacks)
        warnings.warn(
            "No op of this model got a TensorRT engine, so it will run no faster than before."
            + "".join(list(reasons)[:5]),
            TrtCompileWarning,
            stacklevel=3,
        )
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
    """Under `strict`, each branch within the profiles is served. Else calls check the guards."""
    table, device, options = declaration.table(), placement.device, placement.options
    whole = declaration.region(table)
    target = checked_target(placement)
    if not options.dryrun:
        prepare_worker(device, options)  # it starts while this process traces
    eager = Original(model, declaration, device) if isinstance(model, nn.Module) else None
    tracer = Tracer(model, declaration, table, device, target.precision, eager, strict)
    with tracing_alone():
        try:
            pieces = tracer.pieces(whole)
        except Untraceable as error:
            if eager and strict:
                error.args = (f"{error}{_traceable_parts(eager, whole)}",)
            raise
        _warn_if_training(pieces[0].graph)
        neutral, unread = _try_original(eager, pieces) if eager else ({}, ())

    signature = dataclasses.replace(declaration.signature(pieces[0].output, neutral), unread=unread)
    parts, calls, weights = [], [], None
    if options.refittable:
        state_dict = model.state_dict() if isinstance(model, nn.Module) else model.state_dict
        weights = name_weights([piece.graph for piece in pieces], state_dict)
    if options.activation_dtype:
        leaves = [leaf for _, leaf in declaration.variables]
        calls = flat_calls(calibration_calls, leaves, signature, table, device)
    for index, (graph, region, _, _, reason) in enumerate(pieces):
        given = zip(graph.find_nodes(op="placeholder"), declaration.variables, strict=True)
        examples = {node.name: x for node, (_, x) in given if isinstance(x, torch.Tensor)}
        own = options
        if index and options.debug_dir:
            own = dataclasses.replace(own, debug_dir=Path(options.debug_dir, f"trace_{index}"))
        job = Job(graph, signature, region.table, region.symbols, device, own, target, examples)
        calibrate(job, calls)
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            with autocast_disabled():
                artifact = compile_and_check(job, choices)
            if options.verify:
                Verifier(job, artifact, eager).check()
        parts.append(Part(artifact, region.profiles, reason))
    conditions = (whole if pieces[1:] else pieces[0].region).table.conditions
    artifact = joined(dataclasses.replace(table, conditions=conditions), parts)
    compiled = CompiledModule(dataclasses.replace(artifact, weights=weights), placement)
    log.info("%s", compiled.report)
    return compiled


def checked_target(placement: Placement) -> Target:
    """Raises if it cannot do what the options ask."""
    device, options = placement.device, placement.options
    target = Target.for_building(device, options.compute_capabilities)
    target.check_types([options.weight_dtype], device, "The options ask for")
    if options.refittable and placement.runtime != "reference" and not options.dryrun:
        check_refit_support(device, target.compute_capabilities)
    return target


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


def _try_original(eager: Original, pieces: Sequence[Piece]) -> tuple[dict[str, Any], Any]:
    """Warns of state that the traces lack, and returns the keywords that change nothing."""
    nodes = [node for piece in pieces for node in piece.graph.nodes]
    state = [str(node.target) for node in nodes if facts.is_state(node)]
    is_repeatable, lost = not state and not any(map(kinds.is_random, nodes)), set()
    for piece in pieces:
        if changes := piece.changes:
            is_read = changes.tensors and is_repeatable and eager.remembers(piece.region)
            lost |= changes.numbers | (changes.tensors if is_read else set())
    if lost:
        warnings.warn(
            f"The model's forward changes {', '.join(map(repr, sorted(lost)))}, but the compiled "
            "model repeats the values of its first call. Keep such state in a tensor that exists "
            "before that call, and keeps its shape.",
            TrtCompileWarning,
            stacklevel=6,
        )
    region = pieces[0].region
    return eager.neutral_keywords(region, state), eager.unread_parameters(region, state)


def _traceable_parts(eager: Original, whole: Region) -> str:
    """A sentence that names the submodules that export can trace, if the model runs and has any."""
    seen: dict[str, Any] = {}
    for inputs in eager.made_up(whole):
        with contextlib.suppress(Exception):  # the model's own, of any kind
            seen = record(eager.model, [eager.declaration.call(inputs)])
            break
    attempts = itertools.count()

    def traces(name: str) -> bool:
        if next(attempts) < _MAX_PARTS_TRIED:
            with contextlib.suppress(TrtCompileError):
                module = eager.model.get_submodule(name)
                part = Declaration.for_module(module, *declared(seen[name]))
                return bool(export(module, part, part.table(), eager.device))
        return False

    names = ", ".join(outermost(seen, traces))
    return names and (
        f"\nExport can trace these submodules: {names}. "
        "trtcompile.compile_submodules(model, calls) compiles them in place."
    )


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
