"""The operators that lowering introduces, defined in PyTorch for wherever no engine runs them."""

import torch

_LIBRARY = torch.library.Library("trtcompile", "DEF")
_LIBRARY.define("update_cache(Tensor cache, Tensor new, Tensor start) -> Tensor")
_LIBRARY.define("quantized_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias) -> Tensor")


@torch.library.impl(_LIBRARY, "update_cache", "CompositeImplicitAutograd")
def _update_cache(cache: torch.Tensor, new: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    return cache.index_copy(2, torch.arange(new.shape[2], device=new.device) + start, new)


@torch.library.impl(_LIBRARY, "quantized_linear", "CompositeImplicitAutograd")
def _quantized_linear(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight.to(x.dtype) * scale[:, None], bias)


#: A cache of [batch, heads, slots, head size] with `new` in the slots from `start` on.
update_cache = torch.ops.trtcompile.update_cache.default
#: `linear` with 8-bit weights, and a scale for each of their rows.
quantized_linear = torch.ops.trtcompile.quantized_linear.default
