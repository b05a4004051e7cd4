"""Reads at positions given by tensors match eager, and a bad index reaches no valid row."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, compile_model, ranged
from sweep import sweep, variants


@variants(torch.float16, torch.int32, torch.bool)
def test_reads(dtype, dynamic):
    def function(x, seeds):
        rows, columns = x.shape[0], x.shape[2]
        spread = seeds.long().abs() + torch.arange(seeds.shape[0], device=x.device) * 3
        i, j = spread % (2 * rows) - rows, spread % (2 * columns) - columns
        return (
            x[i],
            x[:, :, j[:, None]],
            x[i[:, None], :, j],
            x[:, spread % 4, j],
            x[[0, -1], 1],
            x.index_select(-1, spread % columns),
            x.gather(2, (spread % columns).expand(1, 3, -1)),
            x.take(j),
            F.embedding((spread % rows)[None], x[:, 0]),
        )

    sweep(function, ((1, 3, 5), 4, (1, 5, 7)), ((0, 4, 6),), dtype=dtype, dynamic=dynamic)


#: For 6 rows. Some are valid after wrapping twice, and some after truncation to 32 bits.
INVALID = [6, 7, -7, -8, 10**6, 2**31 - 1, 2**32 + 4, 4 - 2**32, -(2**40), 2**63 - 1, -(2**63)]


def compile_for_rows(function, dynamic):
    """Returns the results for a table of 6 rows, none of them zero, and the indices 1 and `i`."""
    table = torch.arange(1.0, 37, device=DEVICE).view(6, 6)
    inputs = [ranged(((2, 6, 8) if dynamic else 6, 6)), ranged((2,), dtype=torch.int64)]
    fast = compile_model(function, inputs)
    return table, lambda i: fast(table, torch.tensor([1, i], device=DEVICE))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_read_out_of_range_gives_zeros(dynamic):
    def function(x, i):
        wrapping = x[i], x[i.clamp(1, 1), i], x[i, i.clamp(1, 1)], x[:, 0].take(i)
        plain = F.embedding(i, x), x.index_select(0, i), x.gather(0, i[:, None].expand(2, 6))
        return wrapping, plain

    _, run = compile_for_rows(function, dynamic)
    for index in [*INVALID, -1]:
        wrapping, plain = run(index)
        for result in plain + wrapping * (index != -1):
            assert result[0].all() and not result[1].any(), index


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_out_of_range_is_dropped(dynamic):
    def function(x, i):
        each, new, one = i[:, None].expand(2, 6), x.new_full((2, 6), -1), i.clamp(1, 1)
        wrapping = (
            x.index_put((i,), new),
            x.index_put((i,), new, accumulate=True),
            x.index_put((one, i), new[:, 0]),
            x.index_put((i, one), new[:, 0]),
            x.index_fill(0, i, -1),
            x[:, 0].put(i, new[:, 0]),
        )
        plain = x.scatter(0, each, -1), x.scatter_add(0, each, new), x.index_copy(0, i, new)
        return wrapping, (*plain, x.index_add(0, i, new))

    table, run = compile_for_rows(function, dynamic)
    for index in [*INVALID, -1]:
        wrapping, plain = run(index)
        for result in plain + wrapping * (index != -1):
            changed = result != (table if result.ndim == 2 else table[:, 0])
            assert changed.view(6, -1).any(1).tolist() == [False, True] + [False] * 4, index
            assert changed.sum() in (1, 6), index


def test_a_cache_write_that_starts_out_of_range_is_dropped():
    def step(cache, new, start):
        return cache.index_copy_(2, start + torch.arange(2, device=new.device), new).sum(2)

    arena, new = torch.zeros(3, 1, 2, 6, 8, device=DEVICE), torch.ones(1, 2, 2, 8, device=DEVICE)
    fast = compile_model(step, [arena[1], new, torch.tensor(0)])
    assert any(output.updates is not None for output in fast.engines[0].spec.outputs)
    for start in [*INVALID, -1, -3]:
        fast(arena[1], new, torch.tensor(start, device=DEVICE))
        assert not arena.any(), start
    fast(arena[1], new, torch.tensor(5, device=DEVICE))
    assert arena.sum() == arena[1, :, :, 5].sum() == 16
