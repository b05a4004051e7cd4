"""Writes at positions given by tensors, masks and slices match eager."""

import pytest
import torch
from harness import check, compile_model, ranged
from sweep import sweep, variants

X, UPDATES = ((4, 5, 7), 3), ((0, 3, 4), 3)


@variants(torch.float16, torch.int64, torch.bool)
def test_overwriting(dtype, dynamic):
    def function(x, updates):
        slots = x.shape[0] - 1 - torch.arange(updates.shape[0], device=x.device)
        each = slots[:, None].expand_as(updates)
        return (
            x.scatter(0, each, updates),
            x.scatter(0, each[:, :1], 1),
            x.index_copy(0, slots, updates),
            x.t().index_copy(-1, slots, updates.t()),
            x.index_fill(0, slots - x.shape[0], 1),
            x.index_put((slots - x.shape[0],), updates),
            x.index_put((slots, slots % x.shape[1]), updates[:, 0]),
            x.index_put((slots[:, None],), x[0]),
        )

    sweep(function, X, UPDATES, dtype=dtype, dynamic=dynamic)


@variants(torch.float16, torch.int64)
def test_accumulating(dtype, dynamic):
    def function(x, updates):
        slots = torch.arange(updates.shape[0], device=x.device) % 2 * 2
        each = slots[:, None].expand_as(updates)
        return (
            x.scatter_add(0, each, updates),
            x.scatter_add(0, each[:, :1], updates),
            x.index_add(0, slots, updates, alpha=2),
            x.index_put((slots - 1,), updates, accumulate=True),
            *(
                x.scatter_reduce(0, each, updates, reduce, include_self=include_self)
                for reduce in ("sum", "prod", "mean", "amax", "amin")
                for include_self in (True, False)
            ),
        )

    sweep(function, X, UPDATES, dtype=dtype, dynamic=dynamic)


def test_a_nan_or_infinity_reaches_only_its_own_slot():
    def function(x, slots, updates):
        return [x.scatter_reduce(0, slots, updates, reduce) for reduce in ("sum", "amax", "amin")]

    updates = torch.tensor([torch.nan, 1.0, torch.inf, 2.0, -3.0])
    x = torch.tensor([0.0, 1.0, 2.0, torch.nan, 4.0])
    check(function, (x, torch.tensor([0, 0, 1, 2, 3]), updates))


def test_accumulating_very_many_updates_is_left_to_torch():
    def function(x, slots):
        return x.index_add(0, slots, x.sin())

    inputs = [ranged((5000, 8)), ranged((5000,), dtype=torch.int64)]
    assert "so many updates" in str(compile_model(function, inputs, fallbacks=1).report)


@variants(torch.bfloat16, torch.int64)
def test_masks_and_slices(dtype, dynamic):
    def function(x):
        y, z = x.clone(), x.clone()
        y[x > 1] = 7
        y[:, x[0, :, 0] > 0] = x[0, 0]
        z[1:, ::2] = x[:-1, 1::2]
        z[-1] = 3
        z[:, 1:3] += 1
        return (
            y,
            z,
            x.masked_scatter(x[0] > 0, x.flip(0)),
            x.index_put((x[:, 0, 0] > 0,), x[0], accumulate=True),
            x.diagonal_scatter(x.diagonal(1, 2, 1) * 2, 1, 2, 1),
        )

    sweep(function, ((3, 4, 5), 4, (5, 6, 7)), dtype=dtype, dynamic=dynamic)


@pytest.mark.parametrize("accumulate", [False, True])
def test_mask_takes_one_value_for_each_selected_slot(accumulate):
    def function(x, mask, values):
        return x.index_put((mask,), values, accumulate)

    masks = torch.tensor([[1, 0, 1, 0, 1], [0, 0, 1, 1, 1]]).bool()
    check(function, *((torch.randn(5, 2), mask, torch.randn(3, 2)) for mask in masks))
