"""Constant masks, and tensors that serve as Python indices, need no PyTorch op."""

import pytest
import torch
from harness import DEVICE, check, ranged
from torch import nn

CALLS = [(torch.randn(rows, 3, 4),) for rows in (2, 5)]
ROWS = [ranged(((2, 3, 5), 3, 4))]


class Masked(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("scores", torch.tensor([[1, 0, 2, 0], [0, 3, 0, 0], [4, 0, 0, 1]]))

    def forward(self, x):
        return self.function(x, self.scores > 0)


def doubled(x, mask):
    x = x.clone()
    x[:, mask] = x[:, mask] * 2
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x[:, mask].softmax(-1).view(-1),
        lambda x, mask: (y := x[..., mask[0]]) / y.shape[-1],
        lambda x, mask: x[:, mask][:, mask[mask].cumsum(0) > 2] + 1,
        lambda x, mask: x[(..., *torch.where(mask))] * mask.sum().item(),
        lambda x, mask: x.sum(0).masked_select(mask[0]),
        lambda x, mask: x.repeat_interleave(mask.sum(1), 1),
        lambda x, mask: torch.cat([x[:, mask & False], x[:, 0]], 1),
        doubled,
    ],
)
def test_constant_masks(function):
    check(Masked(function), *CALLS, inputs=ROWS)


def test_a_mask_from_data_after_a_constant_one_stays_in_pytorch():
    model = Masked(lambda x, mask: (y := x[:, mask].sin())[y > 0].cos())
    fast = check(model, *CALLS, inputs=ROWS, fallbacks=None)
    assert not any("sin" in op for op in fast.report.fallback_ops)


def test_a_tensor_as_an_index():
    def model(x, step):
        y = x.clone()
        y[:, step] = x[:, step + 1] * 2
        return y

    check(model, *((torch.randn(2, 5, 3), torch.tensor(step)) for step in (0, 3, -2)))


def test_tensors_as_indices_among_every_other_kind():
    def model(x, i, j):
        return [y * 2 for y in (x[i], x[..., j, None, 1:], x[None, i, ..., j], x[[1, 0], j, i])]

    positions = torch.tensor([[0, 2], [-1, 1]])
    check(model, *((torch.randn(2, 3, 4, 5), *pair) for pair in positions))


class Cached(nn.Module):
    def __init__(self, positions):
        super().__init__()
        self.positions = positions
        self.register_buffer("cache", torch.zeros(1, 2, 16, 8))

    def forward(self, new, start):
        self.cache.index_copy_(2, self.positions(start, new.shape[2]), new)
        return self.cache.sum(2)


WRITES = [(torch.randn(1, 2, count, 8), torch.tensor(at)) for count, at in ((3, 4), (5, 9))]


@pytest.mark.parametrize(
    "positions",
    [
        lambda start, count: torch.arange(start, start + count, device=DEVICE),
        lambda start, count: torch.arange(first := start.item(), first + count, device=DEVICE),
    ],
)
def test_a_cache_write_from_a_tensor_on_is_in_place(positions):
    inputs = [ranged((1, 2, (2, 3, 5), 8)), torch.tensor(4)]
    fast = check(Cached(positions), *WRITES, inputs=inputs)
    assert fast.artifact.program.is_one_engine


@pytest.mark.parametrize(
    "positions",
    [
        lambda start, count: torch.arange(first := start.item() // 2, first + count, device=DEVICE),
        lambda start, count: torch.arange(count, device=DEVICE) + start.item(),
    ],
)
def test_a_cache_write_from_a_python_number_on(positions):
    check(Cached(positions), WRITES[0], engines=None, fallbacks=None)
