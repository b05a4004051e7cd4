"""Turns entries of PyTorch's OpInfo database into models, inputs and ranges."""

import itertools
import random
from dataclasses import dataclass, replace

import hypothesis
import torch
from harness import DEVICE
from torch import nn
from torch.utils import _pytree as pytree

from trtcompile import Input
from trtcompile.target.library import DTYPES

# Torch's test library freezes the backend flags and loads its own hypothesis profile on import.
with torch.backends.__allow_nonbracketed_mutation():
    _profile = hypothesis.settings.get_current_profile_name()
    from torch.testing._internal.common_methods_invocations import op_db  # noqa: F401

    hypothesis.settings.load_profile(_profile)

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.bool)

_MAX_ELEMENTS = 20_000


def tensors_in(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


@dataclass
class Sample:
    """One call of an op. Its tensors are on the CPU, so that every machine draws the same."""

    op: object
    args: tuple
    kwargs: dict

    @property
    def tensors(self):
        return tensors_in((self.args, self.kwargs))

    def __str__(self):
        def describe(x):
            return f"{x.dtype}{list(x.shape)}"

        args, kwargs = pytree.tree_map_only(torch.Tensor, describe, (self.args, self.kwargs))
        return f"{self.op.full_name}(*{args}, **{kwargs})"

    def holding(self, tensors):
        supply = iter(tensors)
        args, kwargs = pytree.tree_map(
            lambda x: next(supply) if isinstance(x, torch.Tensor) else x,
            (self.args, self.kwargs),
            is_leaf=lambda x: isinstance(x, torch.Size),
        )
        return replace(self, args=args, kwargs=kwargs)

    def call(self, device):
        """Clones the results, because a view of an input is PyTorch's to return."""
        kwargs = self.kwargs | ({"device": device} if "device" in self.kwargs else {})
        results = pytree.tree_leaves(self.op(*self.args, **kwargs))
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in results]

    def eager(self, device="cpu"):
        with torch.no_grad():
            return self.holding(x.to(device, copy=True) for x in self.tensors).call(device)

    def eager_in_float32(self, device):
        """Computed from the same inputs without half precision, and rounded once."""
        wide = self.holding(x.float() if x.dtype in FLOATS else x for x in self.tensors)
        pairs = zip(wide.eager(device), self.eager(device), strict=True)
        return [x.to(like.dtype) if isinstance(x, torch.Tensor) else x for x, like in pairs]

    def is_valid(self, device="cpu"):
        """On the CPU, a bad index is an exception and not a device-side assert."""
        try:
            self.eager(device)
        except Exception:
            return False
        return True

    def is_valid_at(self, sizes):
        """Some of eager's kernels for a GPU fail where the result is empty."""
        if not (sample := self.resized(sizes)).is_valid():
            return False
        return all(x.numel() for x in tensors_in(sample.eager())) or sample.is_valid(DEVICE)

    def resized(self, sizes):
        """With each axis whose size is a key of `sizes` cut to that key's value."""
        return self.holding(
            x[tuple(slice(sizes.get(n, n)) for n in x.shape)].contiguous() for x in self.tensors
        )


class Model(nn.Module):
    """Many samples side by side, so that they share an engine."""

    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, tensors, unused):  # export needs a tensor, which some ops do not take
        return [s.holding(own).call(DEVICE) for s, own in zip(self.samples, tensors, strict=True)]


def dtypes_of(op):
    both = op.supported_dtypes("cpu") & op.supported_dtypes("cuda")
    return [dtype for dtype in (*FLOATS, *INTEGERS) if dtype in both]


def draw(op, dtype):
    """Valid samples in a seeded order. Those in types that TensorRT lacks come only if all do."""
    inputs = itertools.islice(op.sample_inputs("cpu", dtype), 300)
    samples = [Sample(op, (x.input, *x.args), x.kwargs) for x in inputs]
    random.Random(f"{op.full_name} {dtype}").shuffle(samples)
    foreign, found = [], False
    for sample in samples:
        plain = all(x.layout == torch.strided for x in sample.tensors)
        if plain and all(x.numel() <= _MAX_ELEMENTS for x in sample.tensors) and sample.is_valid():
            if all(x.dtype in DTYPES for x in sample.tensors + tensors_in(sample.eager())):
                found = True
                yield sample
            else:
                foreign.append(sample)
    if not found and dtype == dtypes_of(op)[0]:
        yield from foreign


def shrinkable(sample, *, to_one, limit=None):
    """The least size to which the axes of each size can be cut together, where eager allows it."""
    least = {}
    for size in dict.fromkeys(n for x in sample.tensors for n in x.shape if n > 2 - to_one):
        if len(least) != limit and sample.is_valid_at(least | {size: size - 1}):
            reaches_one = to_one and sample.is_valid_at(least | {size: 1})
            least[size] = 1 if reaches_one else size - 1
    return least


def ranges(sample, least):
    return [
        Input(
            min_shape=[least.get(n, n) for n in x.shape],
            opt_shape=x.shape,
            max_shape=x.shape,
            dtype=x.dtype,
        )
        if least.keys() & set(x.shape)
        else x.to(DEVICE)
        for x in sample.tensors
    ]
