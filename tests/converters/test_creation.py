"""Creation ops at dynamic sizes; at fixed ones they are folded into constants."""

import pytest
import torch
from harness import check, ranged


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_tensors_are_made_in_the_engine(dtype):
    def model(x):
        n, like = x.shape[0], {"dtype": dtype, "device": x.device}
        full = torch.zeros(n, 2, **like), torch.full((2, n), n, **like), x.new_ones(n, dtype=dtype)
        counts = torch.arange(n, **like), torch.arange(3 * n, n, -2, **like)
        return full, counts, torch.eye(n, 3, **like), torch.ones(n, n, **like).triu(1)

    check(model, *[(torch.zeros(n),) for n in (1, 2, 7)], inputs=[ranged([(1, 4, 8)])])


def test_fractional_steps():
    def model(x):
        n = x.shape[0]
        return torch.linspace(-1, n, 5, device=x.device), torch.arange(n, device=x.device) * 0.1

    check(model, *[(torch.zeros(n),) for n in (1, 2, 7)], inputs=[ranged([(1, 4, 8)])])
