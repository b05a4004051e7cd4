"""Products and distances match eager."""

import torch
import torch.nn.functional as F
from sweep import sweep, variants

POINTS = ((1, 2, 3), (1, 3, 5), 4), ((1, 2, 3), (1, 5, 6), 4)


@variants()
def test_products(dtype, dynamic):
    def function(a, b, weight):
        return (
            torch.einsum("bik,bjk->bij", a, b),
            torch.einsum("bik,okl,bjl->oij", a, weight, b),
            torch.einsum("...k,okk->o...", a, weight),
            torch.outer(a[0, :, 0], b[0, :, 0]),
            torch.tensordot(a, weight, ([2], [1])),
        )

    sweep(function, *POINTS, (3, 4, 4), dtype=dtype, dynamic=dynamic)


@variants()
def test_bilinear(dtype, dynamic):
    """Apart, because TensorRT-RTX 1.6 fails to build it beside an einsum of the same input."""

    def function(a, weight):
        return F.bilinear(a, a.sin(), weight, weight[:, 0, 0])

    sweep(function, POINTS[0], (3, 4, 4), dtype=dtype, dynamic=dynamic)


@variants()
def test_distances(dtype, dynamic):
    def function(a, b):
        return [torch.cdist(a, b, p) for p in (0, 1, 2, 3, torch.inf)]

    sweep(function, *POINTS, dtype=dtype, dynamic=dynamic)
