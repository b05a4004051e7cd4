"""What the user asked of `torch.compile`: its options, and the call that is in progress.

A graph's inputs say little about that call. Dynamo drops and reorders arguments, and may trace a
decorator, a submodule or the rest of a function instead. So the call is read from the stack.
"""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from trtcompile.aliases import pop_inputs
from trtcompile.errors import TrtCompileError
from trtcompile.frontend.declaration import Declaration, normalize
from trtcompile.options import Options
from trtcompile.profiles.input import Input
from trtcompile.profiles.pinning import PINS
from trtcompile.profiles.table import AUTO, InputSpec, ProfileTable
from trtcompile.torch_internals import DynamoCall, pytree

#: The options that stand for each of Inductor's modes. CUDA graphs are on by default.
_MODES: dict[str | None, dict[str, Any]] = {
    None: {},
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"tune": True},
    "max-autotune-no-cudagraphs": {"tune": True, "cuda_graphs": False},
}


class Request:
    """The options and declared inputs of one use of `torch.compile`."""

    def __init__(self, options: Mapping[str, Any], mode: str | None) -> None:
        if mode not in _MODES:
            known = ", ".join(repr(name) for name in _MODES if name)
            raise TrtCompileError(f"mode={mode!r} is unknown. Give {known}, or options= instead.")
        given = _MODES[mode] | dict(options)
        inputs = pop_inputs(given, given.pop("inputs", None))
        self._declared = normalize(inputs, given.pop("kwarg_inputs", None))
        if any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(self._declared)):
            raise TrtCompileError(
                "Under torch.compile, inputs cannot hold tensors, since torch compares options "
                "with ==. Write Input(x.shape, dtype=x.dtype), or None to leave one undeclared."
            )
        if "calibration_calls" in given:
            raise TrtCompileError(
                "Under torch.compile, the first call is the one that calibrates. Drop "
                "calibration_calls, or use trtcompile.compile."
            )
        self.options = Options.parse(given)
        if self.options.refuse_new_shapes:
            raise TrtCompileError(
                "refuse_new_shapes needs warmup(), which only trtcompile.compile's result has. "
                "Under torch.compile, declare buckets and use torch.compiler.set_stance()."
            )
        self._default_pin = AUTO if self.options.auto_select_profiles else 0

    def pin(self) -> int:
        """The declared profile that the object being called is pinned to, or AUTO."""
        if (pins := PINS.get()) and (call := DynamoCall.current()):
            return pins.get(call.context, self._default_pin)
        return self._default_pin

    def callee(self) -> tuple[str, tuple[str, int]]:
        """The name of what is being called, and the file and line that define it."""
        callee = _callee()
        function = inspect.unwrap(getattr(callee, "forward", callee))
        code = getattr(function, "__code__", None)
        name = getattr(callee, "__name__", type(callee).__name__)
        return name, (code.co_filename, code.co_firstlineno) if code else (name, 0)

    def modules(self) -> Iterator[nn.Module]:
        """The module being called and its parts, if it or one of its methods was compiled."""
        callee = _callee()
        owner = getattr(callee, "__self__", callee)
        return owner.modules() if isinstance(owner, nn.Module) else iter(())

    def match(self) -> tuple[ProfileTable, list[Any]]:
        """The declared inputs that this call passes, and their values."""
        if not any(self._declared) or not (call := DynamoCall.current()):
            return ProfileTable((None,), ()), []
        signature, (inputs, kwarg_inputs) = _signature(call.callee), self._declared
        if next(iter(signature.parameters), None) == "self":  # a decorated method
            inputs = (None, *inputs)
        try:
            declared = _bind(signature, inputs, kwarg_inputs)
        except TypeError as error:
            raise TrtCompileError(
                f"The inputs do not fit the parameters {signature}: {error}."
            ) from None
        passed = _bind(signature, call.args, call.kwargs)
        table = Declaration((), {}, declared, 0).table()
        leaves = pytree.tree_leaves_with_path(declared)
        values = [_lookup(passed, path) for path, leaf in leaves if isinstance(leaf, Input | range)]
        specs = tuple(spec for spec, x in zip(table.inputs, values, strict=True) if x is not None)
        return dataclasses.replace(table, inputs=specs), [x for x in values if x is not None]

    def specs_by_id(self) -> dict[int, InputSpec]:
        """The declaration of each of this call's tensors that has one."""
        table, values = self.match()
        return dict(zip(map(id, values), table.inputs, strict=True))

    def check(self, pin: int) -> None:
        """Raises what a module from `trtcompile.compile` would raise for this call's inputs."""
        table, values = self.match()
        meta = torch.device("meta")  # a declaration names no device
        table.selector(meta)(
            [torch.empty_like(x, device=meta) if torch.is_tensor(x) else x for x in values], pin
        )


def _callee() -> Any:
    return call.callee if (call := DynamoCall.current()) else None


def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # a builtin
        return inspect.signature(lambda *args, **kwargs: None)


def _bind(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in signature.bind_partial(*args, **kwargs).arguments.items():
        is_kwargs = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        named |= value if is_kwargs else {name: value}
    return named


def _lookup(arguments: dict[str, Any], path: Any) -> Any:
    try:
        return pytree.key_get(arguments, path)
    except (LookupError, AttributeError, TypeError):
        return None
