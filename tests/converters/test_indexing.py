"""Reads at positions given by tensors match eager."""

import torch
import torch.nn.functional as F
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
