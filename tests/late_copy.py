"""A kernel that lets the next one start at once, as cuBLAS's may, and writes 5 ms later."""

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def _copy(target, source, count):
    cuda.gdc_launch_dependents()
    start = cuda.globaltimer()
    while cuda.globaltimer() - start < 5_000_000:
        pass
    for first in range(0, count, 1024):
        at = first + tl.arange(0, 1024)
        tl.store(target + at, tl.load(source + at, at < count), at < count)


def late_copy(source):
    target = torch.zeros_like(source)
    _copy[(1,)](target, source, source.numel())
    return target
