"""Rules for the layers that make, convert and rearrange tensors."""

import torch
from torch import Tensor

from trtcompile.reference.rules import Ints, along, ints, require, rule


@rule("CONSTANT", "IConstantLayer")
def constant(weights: Tensor) -> Tensor:
    return weights


@rule("IDENTITY", "IIdentityLayer")
@rule("ATTENTION_OUTPUT", "IAttentionOutputLayer")
def identity(x: Tensor) -> Tensor:
    return x


@rule("CAST", "ICastLayer")
def cast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


@rule("SHAPE", "IShapeLayer")
def shape_of(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


@rule("ASSERTION", "IAssertionLayer")
def assertion(condition: Tensor, *, message: str) -> None:
    require(condition.all(), message)


@rule("FILL", "IFillLayer")
def linspace(
    shape: Ints, alpha: Tensor | float, beta: Tensor | float, *, operation: str, dtype: torch.dtype
) -> Tensor:
    require(operation == "LINSPACE", f"{operation} has no reference values")
    sizes = ints(shape)
    result = torch.as_tensor(alpha, dtype=dtype).expand(sizes)
    deltas = torch.as_tensor(beta, dtype=dtype).reshape(-1)
    for axis, (size, delta) in enumerate(zip(sizes, deltas, strict=True)):
        result = result + along(torch.arange(size, dtype=dtype) * delta, axis, len(sizes))
    return result


@rule("SHUFFLE", "IShuffleLayer")
def shuffle(
    x: Tensor,
    reshape_dims: Ints | None,
    *,
    first_transpose: tuple[int, ...],
    second_transpose: tuple[int, ...],
    zero_is_placeholder: bool,
) -> Tensor:
    x = x.permute(first_transpose[: x.ndim])
    if reshape_dims is not None:
        sizes = ints(reshape_dims)
        if zero_is_placeholder:
            sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
        x = x.reshape(sizes)
    return x.permute(second_transpose[: x.ndim])


@rule("SQUEEZE", "ISqueezeLayer")
def squeeze(x: Tensor, axes: Tensor) -> Tensor:
    require(all(x.shape[axis] == 1 for axis in ints(axes)), "a squeezed axis must have size 1")
    return x.squeeze(ints(axes))


@rule("UNSQUEEZE", "IUnsqueezeLayer")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    for axis in sorted(axis % rank for axis in ints(axes)):
        x = x.unsqueeze(axis)
    return x


@rule("CONCATENATION", "IConcatenationLayer")
def concatenation(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@rule("SELECT", "ISelectLayer")
def select(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(condition, then, otherwise)


@rule("SLICE", "ISliceLayer")
def slice_(
    x: Tensor,
    start: Ints,
    shape: Ints,
    stride: Ints,
    fill: Tensor | None,
    axes: Ints | None,
    *,
    mode: str,
) -> Tensor:
    sliced = range(x.ndim) if axes is None else [axis % x.ndim for axis in ints(axes)]
    for axis, first, size, step in zip(sliced, ints(start), ints(shape), ints(stride), strict=True):
        require(size >= 0, f"axis {axis} has the negative size {size}")
        length, last = x.shape[axis], first + (size - 1) * step
        inside = size > 0 and 0 <= first < length and 0 <= last < length
        if inside and step > 0:
            x = x[(slice(None),) * axis + (slice(first, last + 1, step),)]
        elif inside and step == 0:
            x = x.narrow(axis, first, 1).expand([size if i == axis else -1 for i in range(x.ndim)])
        elif size == 0:
            x = x.narrow(axis, 0, 0)
        else:
            require(
                inside or mode == "FILL" or (mode != "STRICT_BOUNDS" and length > 0),
                f"elements {first} to {last} are out of bounds on axis {axis} of size {length}",
            )
            x = _sample(x, axis, first + step * torch.arange(size), mode, fill)
    return x


def _sample(x: Tensor, axis: int, index: Tensor, mode: str, fill: Tensor | None) -> Tensor:
    length = x.shape[axis]
    if mode == "WRAP":
        index = index % length
    elif mode == "CLAMP":
        index = index.clamp(0, length - 1)
    elif mode == "REFLECT":
        period = max(2 * (length - 1), 1)
        index = torch.minimum(index % period, -index % period)
    elif mode == "FILL":
        fill = x.new_zeros(()) if fill is None else fill.reshape(())
        x = torch.cat([x, fill.expand(*x.shape[:axis], 1, *x.shape[axis + 1 :])], axis)
        index = index.where((index >= 0) & (index < length), length)
    return x.index_select(axis, index)
