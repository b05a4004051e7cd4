"""`trtcompile.compile`, for modules and exported programs."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import operator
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
from trtcompile.frontend.operand_types import check_operand_types
from trtcompile.frontend.replica import cloned, replica
from trtcompile.frontend.unlifting import functional_graph
from trtcompile.graph import facts, kinds, origins
from trtcompile.options import Options, pop_inputs
from trtcompile.profiles.symbols import Symbols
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
    """Under `strict`, a guard that excludes part of a profile is an error; else calls check it."""
    table, device, options = declaration.table(), placement.device, placement.options
    target = Target.for_building(device, options.compute_capabilities)
    if not options.dryrun:
        prepare_worker(device, options)  # it starts while this process traces
    with tracing_alone():
        if isinstance(model, ExportedProgram):
            program, eager = model, None
            ranges = declared_ranges(program)
        else:
            program = export(model, declaration, table, device)
            eager, ranges = functools.partial(_run_unchanged, model, declaration), []
        # Export leaves out the casts of an enclosing autocast; a second trace adds them.
        graph = functional_graph(program, retrace=torch.is_autocast_enabled(device.type))
        check_operand_types(graph, table)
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
