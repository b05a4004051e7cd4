"""Padding in every mode, and cropping by negative amounts, match eager."""

import torch
import torch.nn.functional as F
from sweep import sweep, variants


@variants(torch.bfloat16, torch.int64)
def test_modes(dtype, dynamic):
    def function(x):
        amounts = [(2, 1, 0, 3), (-1, 2, 1, -2), (1, 2, 2, 1, 1, 0)]
        modes = ["constant", "reflect", "replicate", "circular"]
        return (
            *(F.pad(x, each, mode) for mode in modes for each in amounts),
            F.pad(x, (0, -x.shape[3] % 4, x.shape[0], 0), value=3),
        )

    sweep(function, ((1, 2, 3), 2, (5, 6, 8), (4, 5, 9)), dtype=dtype, dynamic=dynamic)


def test_axis_that_reaches_zero():
    sweep(lambda x: F.pad(x, (1, 1, 2, 0), value=1), ((0, 2, 3), 2), dtype=torch.bool, dynamic=True)
