"""Caches are written in place where the slots are known to be consecutive, and only there."""

import pytest
import torch
from harness import assert_matches, compile_model, ranged
from torch import nn

from trtcompile.artifact.ops import update_rows


class Cached(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("cache", torch.randn(2, 2, 12, 4))

    def forward(self, new, start):
        extra = self.write(self.cache, new, torch.arange(new.shape[2], device=new.device), start)
        return self.cache.sum(2) + (extra.sum() if extra is not None else 0)


def assign(cache, slots, new):
    cache[:, :, slots] = new


IN_PLACE = {
    "offset": lambda cache, new, run, start: cache.index_copy_(2, run + start, new),
    "offsets": lambda cache, new, run, start: cache.index_copy_(-2, start + (run + 1), new),
    "range": lambda cache, new, run, start: cache.index_copy_(
        2, torch.arange(start, start + new.shape[2], device=new.device), new
    ),
    "slice": lambda cache, new, run, start: assign(cache, slice(3, 3 + new.shape[2]), new),
    "broadcast": lambda cache, new, run, start: assign(cache, slice(-2, None), new[:, :, :1]),
}
COPIED = {
    "strided": lambda cache, new, run, start: cache.index_copy_(2, run * 2 + start, new),
    "doubled": lambda cache, new, run, start: cache.index_copy_(2, run + run, new),
    "reads the old": lambda cache, new, run, start: (cache * 2, cache.index_copy_(2, run, new))[0],
}


@pytest.mark.parametrize("name", IN_PLACE | COPIED)
def test_a_buffer(name):
    model = Cached((IN_PLACE | COPIED)[name])
    inputs = [ranged((2, 2, 1, 4), (2, 2, (2, 3, 4), 4)), torch.tensor(0)]
    fast = compile_model(model, inputs)
    in_place = [output.updates is not None for output in fast.engines[0].spec.outputs]
    assert any(in_place) == fast.artifact.program.is_one_engine == (name in IN_PLACE)
    assert fast.report.copied == (() if name in IN_PLACE else ("cache",))
    assert ("whole to update them: cache." in str(fast.report)) == (name in COPIED)
    calls = [
        (torch.randn(2, 2, n, 4), torch.tensor(start)) for n, start in [(4, 0), (1, 4), (2, 5)]
    ]
    assert_matches(fast, model, *calls)


@pytest.mark.parametrize("in_engine", [True, False])
def test_an_input_even_if_strided(in_engine):
    def model(cache, new, start):
        slots = torch.arange(2, device=new.device) + start
        return (
            torch.lgamma(cache.index_copy_(2, slots, new).abs() + 1)
            .neg()
            .exp()
            .sin()
            .cos()
            .abs()
            .sqrt()
        )

    call = (torch.randn(1, 2, 8, 4), torch.randn(1, 2, 2, 4), torch.tensor(3))
    settings = (
        {"engines": 2, "fallbacks": 1} if in_engine else {"fallbacks": None, "min_block_size": 6}
    )
    fast = compile_model(model, call, **settings)
    assert any(out.updates is not None for out in fast.engines[0].spec.outputs) == in_engine
    assert_matches(fast, model, call, (torch.randn(1, 2, 4, 8).mT, *call[1:]))


def test_each_row_has_its_own_start_and_what_falls_outside_is_dropped():
    cache, new, starts = (
        torch.zeros(4, 1, 4, 8),
        torch.ones(4, 1, 2, 8),
        torch.tensor([1, 3, 4, -1]),
    )
    written = [[0, 1, 1, 0], [0, 0, 0, 1], [0] * 4, [0] * 4]
    assert update_rows(cache, new, starts)[:, 0, :, 0].tolist() == written

    def model(cache, new, starts):
        return cache.copy_(update_rows(cache, new, starts)).sum(2)

    fast = compile_model(model, (cache, new, starts))
    assert fast.artifact.program.is_one_engine
    assert_matches(fast, model, (cache, new, starts))
