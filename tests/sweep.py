"""Checks many ops in one engine, at one fixed shape or across the ranges of its inputs."""

import pytest
import torch
from harness import check, ranged

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def variants(*dtypes):
    """Parametrizes a test: float32 at a fixed shape, and with `dtypes` too over the ranges."""
    cases = [(torch.float32, False), *((dtype, True) for dtype in (torch.float32, *dtypes))]
    names = [f"{dtype}-{'dynamic' if dynamic else 'static'}"[6:] for dtype, dynamic in cases]
    return pytest.mark.parametrize(("dtype", "dynamic"), cases, ids=names)


def sample(shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(2 if dtype == torch.bool else 9, shape).to(dtype)


def sweep(function, *shapes, dtype, dynamic, **options):
    """An axis is a size or (min, opt, max). Runs at opt, and if `dynamic` at min and max too."""
    calls = [
        tuple(
            sample([n if isinstance(n, int) else n[corner] for n in shape], dtype)
            for shape in shapes
        )
        for corner in ((1, 0, 2) if dynamic else (1,))
    ]
    inputs = [ranged(shape, dtype=dtype) for shape in shapes] if dynamic else None
    return check(function, *calls, inputs=inputs, **options)
