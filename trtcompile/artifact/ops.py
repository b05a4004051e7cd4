"""The operators that lowering introduces, defined in PyTorch for wherever no engine runs them."""

import torch

from trtcompile.errors import OutOfRangeError

_LIBRARY = torch.library.Library("trtcompile", "DEF")
_LIBRARY.define("update_cache(Tensor cache, Tensor new, Tensor start) -> Tensor")
_LIBRARY.define("quantized_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias) -> Tensor")
_LIBRARY.define(
    "check_index(Tensor? base, int first, int last, int count, int size, bool wraps, str op) -> ()"
)


@torch.library.impl(_LIBRARY, "update_cache", "CompositeImplicitAutograd")
def _update_cache(cache: torch.Tensor, new: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    return cache.index_copy(2, torch.arange(new.shape[2], device=new.device) + start, new)


@torch.library.impl(_LIBRARY, "quantized_linear", "CompositeImplicitAutograd")
def _quantized_linear(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight.to(x.dtype) * scale[:, None], bias)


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
#: `linear` with 8-bit weights, and a scale for each of their rows.
quantized_linear = torch.ops.trtcompile.quantized_linear.default
#: Raises unless the `count` indices from `base.min() + first` to `base.max() + last` suit an axis
#: of `size`. With `wraps`, negative ones count from its end. `op` says who takes them.
check_index = torch.ops.trtcompile.check_index.default
