"""Interpolation and grid sampling match eager."""

import itertools

import torch
import torch.nn.functional as F
from harness import check
from sweep import sweep, variants

IMAGES = ((1, 2, 3), 2, (4, 5, 11), (4, 7, 14))
TARGETS = [{"size": (9, 3)}, {"size": (1, 46)}, {"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}]


@variants(torch.float16)
def test_nearest(dtype, dynamic):
    def function(x):
        return (
            [
                F.interpolate(x, mode=m, **to)
                for m in ("nearest", "nearest-exact")
                for to in TARGETS
            ],
            F.interpolate(x[0], scale_factor=3),
            F.interpolate(x[None], scale_factor=2),
        )

    sweep(function, IMAGES, dtype=dtype, dynamic=dynamic)


@variants(torch.float16)
def test_linear_and_cubic(dtype, dynamic):
    def function(x):
        settings = [
            *itertools.product(["bilinear"], (False, True), TARGETS[1:]),
            ("bicubic", False, TARGETS[3]),
            ("bicubic", True, TARGETS[0]),
        ]
        return (
            [F.interpolate(x, mode=m, align_corners=align, **to) for m, align, to in settings],
            F.interpolate(x[0], size=5, mode="linear"),
            F.interpolate(x[None], size=(3, 4, 9), mode="trilinear"),
            F.interpolate(x, size=(x.shape[3], x.shape[2] + 1), mode="bilinear"),
        )

    sweep(function, IMAGES, dtype=dtype, dynamic=dynamic)


def test_bicubic_factor_moves_pixels_along_an_axis_that_keeps_its_length():
    x = torch.randn(1, 2, 4, 4)
    check(lambda x: F.interpolate(x, scale_factor=(1.2, 2), mode="bicubic"), (x,))


@variants()
def test_antialiased(dtype, dynamic):
    def function(x):
        settings = itertools.product(("bilinear", "bicubic"), TARGETS[::3])
        return [F.interpolate(x, mode=mode, antialias=True, **to) for mode, to in settings]

    sweep(function, IMAGES, dtype=dtype, dynamic=dynamic)


@variants()
def test_grid_sample(dtype, dynamic):
    def function(x, grid):
        settings = [
            ("bilinear", "zeros", False),
            ("bilinear", "border", True),
            ("bilinear", "reflection", False),
            ("nearest", "zeros", True),
            ("bicubic", "border", False),
            ("bicubic", "reflection", True),
        ]
        volume = torch.stack([x, -x, x * 2], 2)
        return (
            [F.grid_sample(x, grid[..., :2], *each) for each in settings],
            F.grid_sample(volume, grid[:, None], "bilinear", "zeros", False),
        )

    sweep(function, IMAGES, ((1, 2, 3), 3, (1, 4, 5), 3), dtype=dtype, dynamic=dynamic)
