"""Every private name of torch that trtcompile uses.

A name that torch drops fails at its first use. Each function under "Conventions" would instead give
a wrong answer, so each has a test in tests/test_torch_internals.py.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OperatorBase as OperatorBase
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._prims_common import is_contiguous_or_false as is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.autograd import profiler
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

pytree = _pytree
autocast_disabled = torch._C._DisableAutocast
subclasses_disabled = torch._C.DisableTorchFunctionSubclass
#: Unlike torch.compiler.disable, this imports Dynamo only when called, and wraps only once.
hidden_from_dynamo = torch._disable_dynamo
assume = torch._check
detect_fake_mode = torch._guards.detect_fake_mode
sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]
address_of = torch._C.TensorBase.data_ptr
version_of = operator.attrgetter("_version")
SET_GRAD_ENABLED = torch._C._set_grad_enabled

#: Imported on first use: these need sympy, Dynamo or a CUDA build, and a saved model may not.
_LAZY = {
    "FloorDiv": "torch.utils._sympy.functions:FloorDiv",
    "Max": "torch.utils._sympy.functions:Max",
    "Min": "torch.utils._sympy.functions:Min",
    "PythonMod": "torch.utils._sympy.functions:PythonMod",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "bound_sympy": "torch.utils._sympy.value_ranges:bound_sympy",
    "decomposition_table": "torch._decomp:decomposition_table",
    "IntWrapper": "torch.export.dynamic_shapes:_IntWrapper",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "inductor": "torch._inductor:compile",
    "dynamo_config": "torch._dynamo:config",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "LocalSource": "torch._dynamo.source:LocalSource",
    "TensorProperty": "torch._dynamo.source:TensorProperty",
    "TensorPropertySource": "torch._dynamo.source:TensorPropertySource",
    "TracingContext": "torch._guards:TracingContext",
    "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "begin_allocating_to_pool": "torch._C:_cuda_beginAllocateCurrentStreamToPool",
    "end_allocating_to_pool": "torch._C:_cuda_endAllocateToPool",
    "release_pool": "torch._C:_cuda_releasePool",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _LAZY[name].partition(":")
    globals()[name] = getattr(importlib.import_module(module), attribute)
    return globals()[name]


# Operators, tensors and modules


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: Any) -> bool:
    """Whether torch defines the op in terms of others, as `linear` by `addmm`."""
    return op._can_decompose()


def composite_kernel(op: Any) -> Callable[..., Any]:
    return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def storage_id(x: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones included."""
    while torch._C._functorch.is_batchedtensor(x):  # as traced inside `vmap`
        x = torch._C._functorch.get_unwrapped(x)
    return x.untyped_storage()._cdata


def named_inner_tensors(x: torch.Tensor, name: str) -> dict[str, torch.Tensor]:
    """The plain tensors that a subclass such as torchao's wraps. A plain tensor is its own."""
    if not _python_dispatch.is_traceable_wrapper_subclass(x):
        return {name: x}
    parts = (named_inner_tensors(getattr(x, k), f"{name}.{k}") for k in x.__tensor_flatten__()[0])
    return {path: y for part in parts for path, y in part.items()}


def inner_tensors(x: torch.Tensor) -> list[torch.Tensor]:
    return list(named_inner_tensors(x, "").values())


def is_quantized_wrapper(x: Any) -> bool:
    """Whether this subclass stands for floats, but holds bytes or integers."""
    if not _python_dispatch.is_traceable_wrapper_subclass(x) or not x.is_floating_point():  # type: ignore[attr-defined]
        return False
    return any(y.itemsize == 1 or not y.is_floating_point() for y in inner_tensors(x))  # type: ignore[arg-type]


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own dict, in which a lookup is far faster than `getattr`."""
    return module._buffers


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


# Tracing


def constant_for_dynamo(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True
    return function


@constant_for_dynamo
def needs_one_graph() -> bool:
    """Whether the trace that Dynamo is making may not break: under export, or `fullgraph`."""
    return __getattr__("InstructionTranslator").current_tx().one_graph


def is_tracing_with_fakes() -> bool:
    """Unlike `torch.compiler.is_exporting`, this speaks of the calling thread alone."""
    return torch._C._get_dispatch_mode(_FAKE_MODE) is not None


_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Ops run for real, and go unrecorded."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def executorch_data_store() -> Any:
    """What a backend puts a delegate's named data into. ExecuTorch is an optional extra."""
    from executorch.exir._serialize._named_data_store import NamedDataStore

    return NamedDataStore()


def is_erased(node: fx.Node) -> bool:
    return node._erased


def with_graph(program: Any, graph: fx.Graph) -> Any:
    """A copy of an `ExportedProgram` that has another graph with the same signature."""
    result = copy.copy(program)
    result._graph_module = fx.GraphModule(program.graph_module, graph)
    result._graph_module.meta.update(program.graph_module.meta)
    return result


def without_effect_tokens(program: Any) -> Any:
    """A second trace orders the ops with effects by tokens, which are inputs and outputs too."""
    from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

    if not program.graph_signature.input_tokens:
        return program
    result = with_graph(program, copy.deepcopy(program.graph))
    result._graph_signature = copy.deepcopy(program.graph_signature)
    return _remove_effect_tokens(result)


def with_constants_as_buffers(program: Any) -> Any:
    """A copy of an `ExportedProgram`. A second trace refuses writes to a plain attribute."""
    from torch.export.graph_signature import InputKind

    result = copy.copy(program)
    result._graph_signature = signature = copy.deepcopy(program.graph_signature)
    for spec in signature.input_specs:
        if spec.kind is InputKind.CONSTANT_TENSOR:
            spec.kind, spec.persistent = InputKind.BUFFER, False
    return result


def is_vmap_step(node: fx.Node) -> bool:
    """Export keeps the entry to and exit from `vmap` as calls, which a second trace removes."""
    return getattr(node.target, "__module__", "") == "torch._functorch.predispatch"


RNNS = tuple(getattr(torch.ops.aten, x).input for x in ("lstm", "gru", "rnn_tanh", "rnn_relu"))


def rnn_results(x: torch.Tensor, hx: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    """Empty results for one of `RNNS`. Torch finds their shapes by unrolling, at a fixed length."""
    *_, bidirectional, batch_first = rest
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    steps = x.transpose(0, 1) if batch_first else x
    output = x.new_empty((*steps.shape[:2], states[0].shape[2] * (1 + bidirectional)))
    finals = (x.new_empty(state.shape) for state in states)
    return output.transpose(0, 1) if batch_first else output, *finals


@contextlib.contextmanager
def rnns_as_loops() -> Iterator[None]:
    """Lets `RNNS` be traced at a length that varies."""
    from torch.export._patches import _register_rnn_while_loop_decomposition
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    def infer(unrolled: Any, x: torch.Tensor, *rest: Any) -> Any:
        needs_values = get_proxy_mode() or not torch._subclasses.fake_tensor.is_fake(x)
        return (unrolled if needs_values else rnn_results)(x, *rest)

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)  # its RNN kernel fixes the length as well
        for op in RNNS:
            unrolled = op.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd]
            kernel = functools.partial(infer, unrolled)
            cleanup.enter_context(_register_rnn_while_loop_decomposition(op, kernel))
            op._dispatch_cache.clear()  # it may hold the unrolling kernel from an earlier trace
            cleanup.callback(op._dispatch_cache.clear)
        yield


# Conventions


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """Lets one thread trace at a time, Dynamo included, and hides its tracer from the others.

    Export patches `nn.Module.__call__` and `__getattr__`, `max` and `min`, and keeps its proxy mode
    in a global. Other threads' modules and symbolic sizes would else be recorded in its graph.
    """
    from torch._dynamo.convert_frame import compile_lock
    from torch._export import non_strict_utils
    from torch.export import _trace
    from torch.fx._symbolic_trace import _Patcher

    tracer = threading.get_ident()

    def only_here(patched: Any, elsewhere: Any) -> Any:
        @functools.wraps(patched)
        def choose(*args: Any, **kwargs: Any) -> Any:
            return (patched if threading.get_ident() == tracer else elsewhere)(*args, **kwargs)

        return choose

    def patch_method(patcher: Any, cls: type, name: str, new_fn: Any, **flags: Any) -> None:
        original_patch_method(patcher, cls, name, only_here(new_fn, getattr(cls, name)), **flags)

    def builtin(*args: Any, real_callable: Any, tensor_callable: Any, **kwargs: Any) -> Any:
        return real_callable(*args, **kwargs)

    no_modes = torch._ops._ModeStackStateForPreDispatch()
    with compile_lock, contextlib.ExitStack() as cleanup:
        # A failed export prints its partial graph, which would bury our own message.
        vars(_trace)["print"] = only_here(lambda *args, **kwargs: None, print)
        cleanup.callback(vars(_trace).pop, "print", None)
        original_patch_method = _Patcher.patch_method
        cleanup.callback(setattr, _Patcher, "patch_method", original_patch_method)
        _Patcher.patch_method = patch_method  # type: ignore[assignment, method-assign]
        for owner, name, elsewhere in (
            (non_strict_utils, "_tensor_min_max", builtin),
            (torch._ops, "mode_stack_state_for_pre_dispatch", lambda: no_modes),
        ):
            cleanup.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, only_here(original, elsewhere))
        yield


@contextlib.contextmanager
def resetting_mode_flags() -> Iterator[None]:
    """Clears torch's global "in a dispatch mode" flags on exit, unless this thread is in one.

    Each mode restores the flags that it found, so modes that overlap in two threads leave them set
    for good. Dynamo then skips every frame.
    """
    try:
        yield
    finally:
        if not torch._C._len_torch_dispatch_stack():
            _python_dispatch._is_in_torch_dispatch_mode = False
            _python_dispatch._is_in_non_infra_torch_dispatch_mode = False
            _python_dispatch._is_in_any_mode_without_ignore_compile_internals = False
            _python_dispatch.set_is_in_mode_without_ignore_compile_internals(False)


@contextlib.contextmanager
def answering_guards(shape_env: Any, answer: Callable[[Any], Any]) -> Iterator[None]:
    """Sends to `answer` each question about sizes that would add a guard to `shape_env`."""

    def evaluate(question: Any, *_: Any, **__: Any) -> Any:
        known = shape_env._maybe_evaluate_static(question)
        return answer(question) if known is None else known

    shape_env.evaluate_expr = shape_env.guard_or_defer_runtime_assert = evaluate
    try:
        yield
    finally:
        del shape_env.evaluate_expr, shape_env.guard_or_defer_runtime_assert


#: What `torch.cuda.synchronize` and `torch.accelerator.synchronize` look up at each call.
_SYNCHRONIZERS = {
    name: getattr(torch._C, name)
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice")
    if hasattr(torch._C, name)
}
_SYNCHRONIZING = torch.cuda.synchronize.__code__, torch.accelerator.synchronize.__code__


def wrap_synchronization(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Sends each device-wide synchronization through `wrap(original)`."""
    for name, original in _SYNCHRONIZERS.items():
        setattr(torch._C, name, wrap(original))


def unwrap_synchronization() -> None:
    wrap_synchronization(lambda original: original)


def is_any_thread_synchronizing() -> bool:
    """Whether one is inside the original, or about to call it. A wrapper has a frame of its own."""
    return any(frame.f_code in _SYNCHRONIZING for frame in sys._current_frames().values())


def is_buffer_assignment(node: fx.Node) -> bool:
    """Whether export appended this write for `self.buffer = new`.

    It names such a node after the overload, and a `copy_` that it traced after the op alone.
    """
    return node.target is torch.ops.aten.copy_.default and node.name.startswith("copy__default")


def original_symbol(size: torch.SymInt) -> Any:
    """The size's expression as it was created, before any guard tied it to another or fixed it."""
    return size.node._expr


def saved_guards(program: Any) -> Sequence[str]:
    """The guards of a loaded `ExportedProgram`, as Python source over the arguments `L`."""
    return getattr(program, "_guards_code", ())


def is_buffer_source(source: Any) -> bool:
    """Whether Dynamo reached an input of its graph through a module's buffers."""
    return "._buffers[" in source.name


def marked_maximum(tensor: Any, axis: int) -> int | None:
    """The `max` that `mark_dynamic` was given for this axis."""
    marks = getattr(tensor, "_dynamo_dynamic_range", ())
    return next((mark.max for mark in marks if mark.dim == axis and mark.max is not None), None)


#: The function through which every call enters what `torch.compile` returned.
_DYNAMO_ENTRY = "compile_wrapper"


class DynamoCall:
    """The innermost call in progress of something that `torch.compile` returned."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        #: The object that stands for this one use of `torch.compile`, as in `dynamo_contexts`.
        self.context = variables["self"]
        self.args, self.kwargs = variables["args"], variables["kwargs"]
        self._function = variables["fn"]

    @classmethod
    def current(cls) -> "DynamoCall | None":
        frame: Any = sys._getframe(1)
        while frame and frame.f_code.co_name != _DYNAMO_ENTRY:
            frame = frame.f_back
        return cls(frame.f_locals) if frame else None

    @property
    def callee(self) -> Any:
        """The module or function that the user compiled."""
        function = self._function
        if not inspect.ismethod(function):  # Dynamo wraps torch's own callables
            function = getattr(function, "__wrapped__", function)
        if getattr(function, "__name__", None) in ("_call_impl", "_wrapped_call_impl"):
            return function.__self__
        return function


def dynamo_contexts(owner: Any, backend: str) -> Iterator[tuple[Any, Any]]:
    """The context and the `options` of each `torch.compile` of this very function or module."""

    def is_entry(function: Any) -> bool:
        return hasattr(function, "__code__") and function.__code__.co_name == _DYNAMO_ENTRY

    functions = [owner]
    if isinstance(owner, nn.Module):  # torch.compile(module) sets one, module.compile() the other
        functions = [vars(owner).get(name) for name in ("forward", "_compiled_call_impl")]
    for function in functions:
        if is_entry(entry := inspect.unwrap(function, stop=is_entry)):
            context = entry.__closure__[entry.__code__.co_freevars.index("self")].cell_contents
            compiler = context.callback
            while hasattr(compiler, "_torchdynamo_orig_backend"):
                compiler = compiler._torchdynamo_orig_backend
            if getattr(compiler, "compiler_name", None) == backend:
                yield context, compiler.kwargs.get("options")
