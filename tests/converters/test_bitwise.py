"""Logic with a constant operand builds, even where the constant decides the result."""

import pytest
import torch
from sweep import sweep


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("constant", [False, True])
def test_a_constant_operand(constant, dynamic):
    def function(x):
        mask, one = x > 4, torch.tensor([constant], device=x.device)
        return (
            *(mask | constant, mask & constant, mask ^ constant, one | mask, one & mask),
            *(torch.logical_or(x, one), torch.logical_and(one, x)),
            torch.where(mask | constant, x, -x),
            *((x - 4) & 5, (x - 4) | 5, (x - 4) ^ 5, x & 0, (x - 4) & -3),
        )

    sweep(function, ((2, 5, 8), 3), dtype=torch.int32, dynamic=dynamic)
