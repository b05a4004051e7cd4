"""`EmbeddingBag` goes into the engine, with bags of one size or with offsets."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, on_device, ranged
from torch import nn


def longs(*axes):
    return ranged(axes, dtype=torch.int64)


@pytest.mark.parametrize(("mode", "padding"), [("mean", None), ("mean", 0), ("max", 0)])
def test_bags_of_one_size(mode, padding):
    calls = [(torch.randint(9, (4, 5)),), (torch.tensor([[0, 0], [0, 3]]),)]
    model = nn.EmbeddingBag(9, 4, mode=mode, padding_idx=padding)
    check(model, *calls, inputs=[longs((2, 3, 4), (2, 5, 6))])


@pytest.mark.parametrize(("mode", "has_end"), [("sum", False), ("mean", True), ("max", False)])
def test_offsets(mode, has_end):
    calls = [
        (torch.randint(9, (7,)), torch.tensor([0, 2, 2, 6, 7])),
        (torch.tensor([1, 1, 4]), torch.tensor([0, 2, 3])),
    ]
    model = nn.EmbeddingBag(9, 4, mode=mode, padding_idx=1, include_last_offset=has_end)
    check(model, *calls, inputs=[longs((2, 6, 9)), longs((3, 4, 5))])


@pytest.mark.parametrize(
    ("offsets", "poison"), [([0, 2, 4], torch.nan), ([0, 1, 4], torch.nan), ([0, 4], 1.0)], ids=str
)
def test_weighted_sums_keep_a_nan_in_its_own_bag(offsets, poison):
    table, offsets = on_device((torch.randn(6, 4), torch.tensor(offsets)))
    table[3] = poison

    def pooled(indices, factors):
        return F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=factors)

    check(pooled, (torch.arange(6), torch.randn(6)))


def test_too_many_uneven_bags_stay_in_pytorch():
    table, call = on_device(torch.randn(9, 4)), (torch.randint(9, (7,)), torch.tensor([0, 2]))
    inputs = [longs((2, 7, 100_000)), longs((2, 3, 1000))]
    check(lambda x, at: F.embedding_bag(x, table, at).sin(), call, inputs=inputs, fallbacks=1)
