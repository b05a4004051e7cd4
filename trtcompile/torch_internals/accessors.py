"""Reads private members of operators, tensors, modules and FX nodes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.autograd import profiler
from torch.utils import _python_dispatch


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


def is_erased(node: fx.Node) -> bool:
    return node._erased


def executorch_data_store() -> Any:
    """What a backend puts a delegate's named data into. ExecuTorch is an optional extra."""
    from executorch.exir._serialize._named_data_store import NamedDataStore

    return NamedDataStore()
