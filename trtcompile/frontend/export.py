"""Exports a module as one program for all of its profiles, trying a few example shapes."""

import functools
import inspect
import itertools
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import sympy
import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel

from trtcompile.artifact import structure
from trtcompile.caller import is_users
from trtcompile.errors import TrtCompileError
from trtcompile.frontend import idioms, operand_types
from trtcompile.frontend.attributes import Changes, make_buffer
from trtcompile.frontend.declaration import Declaration
from trtcompile.frontend.guards import noting_comparisons
from trtcompile.frontend.mistraced import Respelled, may_be_mistraced
from trtcompile.frontend.replica import cloned, replica
from trtcompile.frontend.state import tracing_inner_assignments
from trtcompile.frontend.trace_shapes import candidate_shapes, count_specializations, dynamic_axes
from trtcompile.frontend.unlifting import functional_graph
from trtcompile.frontend.value_tests import NeedsBothBranches, Site, ValueTests
from trtcompile.profiles.input import Shape
from trtcompile.profiles.table import InputSpec, ProfileTable
from trtcompile.torch_internals import IntWrapper, own_buffers, pytree, rnns_as_loops
from trtcompile.trials.samples import samples


class Untraceable(TrtCompileError):
    """`torch.export` failed at every example shape."""


class Trace(NamedTuple):
    program: ExportedProgram
    #: The structure of the model's result.
    output: pytree.TreeSpec
    #: The sizes that the model's own code compared with something.
    compared: tuple[sympy.Expr, ...] = ()
    #: What a call stores in the model's plain attributes.
    changes: Changes | None = None


@torch.backends.opt_einsum.flags(enabled=False)  # its search for an order fixes every size
def export(
    model: nn.Module,
    declaration: Declaration,
    table: ProfileTable,
    device: torch.device,
    example: tuple[Shape, ...] | None = None,
    exact: bool = False,
) -> Trace:
    """`Dim.AUTO` lets the model tie axes and add guards freely; both are checked afterwards.

    The `example` is tried first, and with `exact` alone.
    """
    failures = []
    traces: list[tuple[int, Trace]] = []
    candidates = candidate_shapes(table, declaration.steps.values(), example)
    for shapes in candidates[:1] if exact else candidates:
        # To choose a kernel for attention, torch compares sizes, and so ties those that happen to
        # be equal. The math backend asks nothing, but a `view` may refuse its result's strides.
        for attention in (sdpa_kernel(SDPBackend.MATH), nullcontext()):
            try:
                with attention:
                    trace = _trace(model, declaration, table, shapes, device, bool(traces))
                traces.append((count_specializations(trace.program, table), trace))
                break
            except TrtCompileError:
                raise
            except Exception as error:
                failures.append((shapes, error))
        if traces and not traces[-1][0]:
            break
        if not traces and _value_read_by(failures[-1][1]):  # other shapes would not help
            break
    if traces:
        return min(traces, key=lambda pair: pair[0])[1]
    shapes, cause = failures[1]  # the first shapes, with torch's own choice of attention
    raise Untraceable(_explanation(model, declaration, table, shapes, cause)) from cause


def _explanation(
    model: nn.Module,
    declaration: Declaration,
    table: ProfileTable,
    shapes: tuple[Shape, ...],
    cause: Exception,
) -> str:
    given = ", ".join(
        f"{spec.name} {shape}" for spec, shape in zip(table.inputs, shapes, strict=True)
    )
    problem = (
        f"torch.export could not trace {type(model).__name__} for {given or 'constants alone'}."
    )
    use_dynamo = (
        "use torch.compile(backend='trtcompile'), which runs in Python what it cannot trace"
    )
    if site := _value_read_by(cause):
        return (
            f"{problem} Its Python code depends on the values of a tensor at {site}. Write that "
            f"with torch.where or torch.cond, or {use_dynamo}."
        )
    if shape := next(filter(_is_shape, declaration.arguments.values()), None):
        fix = f"If {shape} is the shape of a tensor, write Input({shape})."
    elif operand_types.is_about_types(str(cause)):
        fix = f"An op may have got the wrong type. {operand_types.advice(table.inputs)}"
    else:
        fix = f"Check that the model takes such inputs, or {use_dynamo}."
    return f"{problem} {fix}\n{type(cause).__name__}: {cause}"


def _value_read_by(error: Exception) -> Site | None:
    """The user's line that needed the values of a tensor, if that is why a trace failed."""
    if isinstance(error, NeedsBothBranches):
        return error.args[0]
    if not isinstance(error, GuardOnDataDependentSymNode):
        return None
    frames = [(x.f_code.co_filename, line) for x, line in traceback.walk_tb(error.__traceback__)]
    return next((Site(*frame) for frame in reversed(frames) if is_users(frame[0])), None)


def _trace(
    model: nn.Module,
    declaration: Declaration,
    table: ProfileTable,
    shapes: tuple[Shape, ...],
    device: torch.device,
    again: bool,
) -> Trace:
    """`again`, after a trace that fixed a size, it keeps `len(x)` and an RNN's length symbolic."""
    as_loops = again or any(isinstance(module, nn.RNNBase) for module in model.modules())
    pairs = zip(table.inputs, shapes, declaration.variables, strict=True)
    values = [_example(spec, shape, leaf, device) for spec, shape, (_, leaf) in pairs]
    dynamic = torch.export.ShapesCollection()
    for spec, value in zip(table.inputs, values, strict=True):
        # Even an int with one value must stay an input, and not become a constant.
        dynamic[value] = dict.fromkeys(dynamic_axes(spec), Dim.AUTO) if spec.dtype else Dim.AUTO
    args, kwargs = declaration.call(values, plain=True)

    def run_export(tests: ValueTests | None, state: Collection[str] = ()) -> Trace:
        changes = Changes()
        with (
            _exportable(model, as_loops, state) as (copied, originals),
            changes.watch(copied),
            tracing_inner_assignments(copied),
            _passing_objects(copied, declaration) as outputs,
            noting_comparisons() as compared,
            idioms.tracing_data_attribute(),
            idioms.without_causal_detection(copied),
            idioms.tracing_len(copied) if again else nullcontext(),
            tests.assumed() if tests else nullcontext(),
        ):
            _name_keywords(copied, kwargs)
            program = torch.export.export(copied, args, kwargs, dynamic_shapes=dynamic)
            for held in (program.constants, program.state_dict):
                held.update({name: originals.get(id(x), x) for name, x in held.items()})
        # Export interprets a GraphModule, such as PT2E gives, without calling its hooks.
        output = outputs[-1] if outputs else program.call_spec.out_spec
        return Trace(program, output, tuple({size.node.expr for size in compared}), changes)

    with rnns_as_loops() if as_loops else nullcontext(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"The tensor attributes? .* assigned during export")
        warnings.filterwarnings("ignore", "_check_is_size", FutureWarning)  # in an RNN's loop
        tests, reads_values = None, False
        try:
            trace = run_export(tests)
        except GuardOnDataDependentSymNode:
            leaves = [leaf for _, leaf in declaration.variables]
            found = ValueTests(model, declaration, samples(table, shapes, leaves, device))
            tests, reads_values = found if found.outcomes else None, True
            with Respelled():
                trace = run_export(tests)
        # An attribute that is read and then replaced is a buffer in all but name.
        state = trace.changes.alike & trace.program.constants.keys() if trace.changes else set()
        is_mistraced = may_be_mistraced(trace.program.graph)
        if is_mistraced or state:
            with Respelled() if is_mistraced or reads_values else nullcontext():
                trace = run_export(tests, state)
    if tests:
        tests.check(functional_graph(trace.program, retrace=False))
    return trace


def _name_keywords(model: nn.Module, keywords: Collection[str]) -> None:
    """Export in torch 2.11 cannot match dynamic shapes to the keywords that `**kwargs` takes."""
    signature, forward = inspect.signature(model.forward), model.forward
    named = {k: x for k, x in signature.parameters.items() if x.kind is not x.VAR_KEYWORD}
    unnamed = [name for name in keywords if name not in named]
    if unnamed and len(named) < len(signature.parameters):

        @functools.wraps(forward)
        def spelled_out(*args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs)

        added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in unnamed]
        vars(spelled_out)["__signature__"] = inspect.Signature([*named.values(), *added])
        model.forward = spelled_out


@contextmanager
def _passing_objects(model: nn.Module, declaration: Declaration) -> Iterator[list[pytree.TreeSpec]]:
    """Lets export see only plain containers. Collects the structure of the model's result."""
    specs = {k: spec for k, spec in declaration.specs.items() if structure.has_objects(spec)}
    outputs: list[pytree.TreeSpec] = []
    passed: dict[str, tuple[Any, list[Any]]] = {}

    def rebuilt(name: str, value: Any) -> Any:
        if name in specs:
            leaves = pytree.tree_leaves(value)
            value = structure.assembler(specs[name])(iter(leaves))
            passed[name] = value, leaves
        return value

    def rebuild(_: nn.Module, args: Any, kwargs: Any) -> Any:
        named = {name: rebuilt(name, value) for name, value in kwargs.items()}
        return tuple(map(rebuilt, declaration.arguments, args)), named

    def flatten(_: nn.Module, __: Any, result: Any) -> Any:
        if edited := [name for name, before in passed.items() if structure.differs(*before)]:
            raise TrtCompileError(
                f"The model replaces a part of its argument {edited[0]!r}, which a compiled model "
                "cannot. Write to tensors in place; compile_generator does so for a KV cache."
            )
        leaves, spec = structure.flatten(result)
        outputs.append(spec)
        return [leaf for _, leaf in leaves]

    with (
        model.register_forward_pre_hook(rebuild, prepend=True, with_kwargs=True),
        model.register_forward_hook(flatten),
    ):
        yield outputs


@contextmanager
def _exportable(
    model: nn.Module, as_loops: bool, state: Collection[str]
) -> Iterator[tuple[nn.Module, dict[int, Any]]]:
    """A replica of the model, and by id the original of each tensor that had to be cloned."""
    registered = set(map(id, itertools.chain(model.parameters(), model.buffers())))
    # cuDNN packs an RNN's weights into one allocation, and the loop refuses aliases.
    rnns = (module for module in model.modules() if as_loops and isinstance(module, nn.RNNBase))
    packed = {id(weight) for rnn in rnns for weight in rnn.parameters()}
    originals: dict[int, Any] = {}

    def replace(x: torch.Tensor) -> torch.Tensor:
        # Export fakes only parameters and buffers. On any other tensor, `add_(1)` really runs.
        is_plain = type(x) is torch.Tensor and x.layout is torch.strided and id(x) not in registered
        if id(x) in packed or (is_plain and x.is_contiguous()):
            originals[id(clone := cloned(x))] = x
            return clone
        if x.requires_grad and x.is_inference():  # which torch refuses to fake
            frozen = nn.Parameter(x.detach(), False) if isinstance(x, nn.Parameter) else x.detach()
            originals[id(frozen)] = x
            return frozen
        return x

    with replica(model, replace) as copied:
        # Export miscounts the root's buffers if one is None, and assigns to the wrong tensor.
        for name in [name for name, x in own_buffers(copied).items() if x is None]:
            vars(copied)[name] = own_buffers(copied).pop(name)
        for path in state:
            make_buffer(copied, path)
        yield copied, originals


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(size) is int for size in value)


def _example(spec: InputSpec, shape: Shape, leaf: Any, device: torch.device) -> Any:
    if spec.dtype is None:
        return IntWrapper(shape[0])  # gives an int an identity
    if isinstance(leaf, torch.Tensor):
        # A copy, or export would take one tensor given twice for one input.
        return leaf.detach().to(device, copy=True)
    return torch.empty(shape, dtype=spec.dtype, device=device)
