"""Whether two tensors share memory, which a model that writes to one of them must know."""

import torch


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the two spans of memory meet, whatever the gaps within them."""

    def end(x: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)
