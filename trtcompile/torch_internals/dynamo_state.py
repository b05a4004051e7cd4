"""Reads what Dynamo knows of a trace, of its inputs, and of the call in progress."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

#: The function through which every call enters what `torch.compile` returned.
_DYNAMO_ENTRY = "compile_wrapper"


def constant_for_dynamo(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True
    return function


@constant_for_dynamo
def needs_one_graph() -> bool:
    """Whether the trace that Dynamo is making may not break: under export, or `fullgraph`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


def is_buffer_source(source: Any) -> bool:
    """Whether Dynamo reached an input of its graph through a module's buffers."""
    return "._buffers[" in source.name


def marked_maximum(tensor: Any, axis: int) -> int | None:
    """The `max` that `mark_dynamic` was given for this axis."""
    marks = getattr(tensor, "_dynamo_dynamic_range", ())
    return next((mark.max for mark in marks if mark.dim == axis and mark.max is not None), None)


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
