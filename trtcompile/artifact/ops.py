"""The operators that lowering introduces, defined in PyTorch for wherever no engine runs them."""

import torch

from trtcompile.artifact.low_bit import LowBit, rounded
from trtcompile.errors import OutOfRangeError

_LIBRARY = torch.library.Library("trtcompile", "DEF")
_LIBRARY.define("update_cache(Tensor cache, Tensor new, Tensor start) -> Tensor")
_LIBRARY.define("update_rows(Tensor cache, Tensor new, Tensor starts) -> Tensor")
_LIBRARY.define("rotate_rows(Tensor x, Tensor shifts, int dim) -> Tensor")
_LIBRARY.define("expert_linear(Tensor x, Tensor weights, Tensor experts) -> Tensor")
_LIBRARY.define("quantized_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias) -> Tensor")
_LIBRARY.define(
    "low_bit_linear(Tensor x, Tensor weight, Tensor scale, Tensor? offset, Tensor? bias, "
    "float? input_scale, bool tied) -> Tensor"
)
_LIBRARY.define(
    "low_bit_embedding(Tensor weight, Tensor indices, Tensor scale, Tensor? offset, "
    "ScalarType dtype) -> Tensor"
)
_LIBRARY.define(
    "check_index(Tensor? base, int first, int last, int count, int size, bool wraps, str op) -> ()"
)


@torch.library.impl(_LIBRARY, "update_cache", "CompositeImplicitAutograd")
def _update_cache(cache: torch.Tensor, new: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    return cache.index_copy(2, torch.arange(new.shape[2], device=new.device) + start, new)


@torch.library.impl(_LIBRARY, "update_rows", "CompositeExplicitAutograd")
def _update_rows(cache: torch.Tensor, new: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    starts, count = starts.view(-1, 1, 1, 1), new.shape[2]
    tokens = torch.arange(cache.shape[2], device=cache.device)[:, None] - starts
    written = new.to(cache.dtype).gather(2, tokens.clamp(0, count - 1).expand(cache.shape))
    return torch.where((starts >= 0) & (tokens >= 0) & (tokens < count), written, cache)


@torch.library.impl(_LIBRARY, "rotate_rows", "CompositeExplicitAutograd")
def _rotate_rows(x: torch.Tensor, shifts: torch.Tensor, dim: int) -> torch.Tensor:
    sources = (torch.arange(x.shape[dim], device=x.device) + shifts[:, None]) % x.shape[dim]
    shape = [size if axis in (0, dim) else 1 for axis, size in enumerate(x.shape)]
    return x.gather(dim, sources.view(shape).expand(x.shape))


@torch.library.impl(_LIBRARY, "expert_linear", "CompositeExplicitAutograd")
def _expert_linear(x: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    result = x.new_zeros(len(x), weights.shape[1])
    for expert in set(experts.tolist()).intersection(range(len(weights))):
        result[experts == expert] = torch.nn.functional.linear(
            x[experts == expert], weights[expert]
        )
    return result


for _name, _fake in {
    "update_rows": lambda cache, new, starts: cache.new_empty(cache.shape),
    "rotate_rows": lambda x, shifts, dim: x.new_empty(x.shape),
    "expert_linear": lambda x, weights, experts: x.new_empty(x.shape[0], weights.shape[1]),
}.items():
    torch.library.register_fake(f"trtcompile::{_name}", _fake, lib=_LIBRARY)


@torch.library.impl(_LIBRARY, "quantized_linear", "CompositeImplicitAutograd")
def _quantized_linear(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Only files of format 1 call this."""
    return torch.nn.functional.linear(x, weight.to(x.dtype) * scale[:, None], bias)


@torch.library.impl(_LIBRARY, "low_bit_linear", "CompositeImplicitAutograd")
def _low_bit_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    offset: torch.Tensor | None,
    bias: torch.Tensor | None,
    input_scale: float | None,
    tied: bool,
) -> torch.Tensor:
    if input_scale is not None:
        x = (rounded(x.float() * (1 / input_scale), weight.dtype).float() * input_scale).to(x.dtype)
    product = torch.nn.functional.linear(x, LowBit(weight, scale, offset).dequantized(x.dtype))
    return product if bias is None else product + bias


@torch.library.impl(_LIBRARY, "low_bit_embedding", "CompositeImplicitAutograd")
def _low_bit_embedding(
    weight: torch.Tensor,
    indices: torch.Tensor,
    scale: torch.Tensor,
    offset: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    def rows(table: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(indices, table)

    picked = rows(weight.view(torch.uint8)).view(weight.dtype)  # not every torch can index fp8
    return LowBit(picked, rows(scale), None if offset is None else rows(offset)).dequantized(dtype)


@torch.library.impl(_LIBRARY, "check_index", "CompositeImplicitAutograd")
def _check_index(
    base: torch.Tensor | None, first: int, last: int, count: int, size: int, wraps: bool, op: str
) -> None:
    if not count:
        return
    if base is not None:
        low, high = [int(base)] * 2 if base.numel() == 1 else torch.stack(base.aminmax()).tolist()
        first, last = first + low, last + high
    least = -size if wraps else 0
    if first < least or last >= size:
        raise OutOfRangeError(
            f"Index {first if first < least else last} is out of range for size {size}, in {op}. "
            f"Keep it within {least}..{size - 1}. The call changed no buffer and no input."
        )


#: A cache of [batch, heads, slots, head size] with `new` in the slots from `start` on.
update_cache = torch.ops.trtcompile.update_cache.default
#: The same with a start for each row of the batch. What falls past the last slot is dropped, and so
#: is all of a row whose start is outside the cache.
update_rows = torch.ops.trtcompile.update_rows.default
#: The ops that an engine performs in the memory of their first operand.
IN_PLACE = (update_cache, update_rows)
#: Each row `x[i]` rolled towards the front by `shifts[i]`, along a `dim` of 1 or more.
rotate_rows = torch.ops.trtcompile.rotate_rows.default
#: Row i is `linear(x[i], weights[experts[i]])`, or zeros if there is no such expert.
expert_linear = torch.ops.trtcompile.expert_linear.default
#: `linear` with a `LowBit` matrix. With `input_scale`, `x` is first rounded to the weight's type
#: in steps of that. `tied` changes no result: it says that an embedding reads the same matrix.
low_bit_linear = torch.ops.trtcompile.low_bit_linear.default
#: The rows of a `LowBit` matrix.
low_bit_embedding = torch.ops.trtcompile.low_bit_embedding.default
#: Raises unless the `count` indices from `base.min() + first` to `base.max() + last` suit an axis
#: of `size`. With `wraps`, negative ones count from its end. `op` says who takes them.
check_index = torch.ops.trtcompile.check_index.default
