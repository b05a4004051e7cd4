"""Views and movement match eager."""

import torch
import torch.nn.functional as F
from harness import check, ranged
from sweep import sweep, variants

aten, prims = torch.ops.aten, torch.ops.prims


@variants(torch.bfloat16, torch.int64, torch.bool)
def test_movement(dtype, dynamic):
    def function(x):
        return (
            *x.unbind(1),
            *x.split(3, -2),
            *x.split([1, 0, 3], 1),
            *x.chunk(3, 1),
            *torch.cat([x, x], 2).chunk(2, 2),
            torch.stack([x, x.flip(0, -1)], -2),
            x.repeat(2, 1, 3, 2),
            x.repeat_interleave(2, 2),
            x.roll((1, -5, 7), (0, 1, 2)),
            x.roll(3),
            x.diagonal(1, 2, 1),
            x.unfold(1, 2, 2),
            x.unfold(2, 2, 3),
            x[:, -3:, 1::2],
            x[:, -9:9, : x.shape[2] // 2],
            x[-1, :, x.shape[2] - 2],
            x.narrow(2, -2, 2),
            x[:, :1].expand(2, -1, 3, -1),
            F.pixel_shuffle(x[..., None], 2),
            x.tril(1),
        )

    sweep(function, ((1, 2, 3), 4, (5, 6, 9)), dtype=dtype, dynamic=dynamic)


@variants()
def test_other_spellings(dtype, dynamic):
    def function(x):
        return (
            aten.view_copy(x, [-1]),
            aten.permute_copy(x, [2, 0, 1]),
            aten.slice_copy(x, 2, 1, -1),
            aten.select_copy(x, 1, -1),
            *aten.split_copy(x, 3, 1),
            aten.copy(x, x[0, 0].long()),
            prims.broadcast_in_dim(x, [x.shape[0], 2, *x.shape[1:]], [0, 2, 3]),
            prims.collapse(x, 0, 1),
            prims.split_dim(x, 1, 2),
            prims.rev(x, [1]),
        )

    sweep(function, ((2, 2, 3), 4, (4, 6, 9)), dtype=dtype, dynamic=dynamic)


def test_axis_that_reaches_zero():
    def function(x):
        return x.flip(0), x.roll(2, 0), x.repeat(2, 2), torch.stack([x, x]), x[::2], x.t()

    sweep(function, ((0, 3, 5), 2), dtype=torch.float32, dynamic=True)


def test_position_computed_from_another_size():
    def function(x, ruler):
        return x.select(0, 4 - ruler.shape[0]) * 2

    calls = [(torch.randn(6, 2), torch.randn(n)) for n in (5, 6, 8)]
    check(function, *calls, inputs=[ranged((6, 2)), ranged(((5, 6, 8),))])
