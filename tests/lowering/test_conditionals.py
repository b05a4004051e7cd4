"""`torch.cond` goes into the engine if all of both branches can."""

import pytest
import torch
from harness import DEVICE, check, ranged
from torch import nn

ROWS = [ranged(((2, 3, 6), 4))]
CALLS = [(torch.randn(rows, 4) + shift,) for rows, shift in ((5, 3), (5, -3), (2, -3), (3, 3))]


def test_two_heads():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.small = nn.Linear(4, 2)
            self.large = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))

        def forward(self, x):
            return torch.cond(x.mean() > 0, lambda h: self.small(h), lambda h: self.large(h), (x,))

    check(Gate(), *CALLS, inputs=ROWS)


def test_eager_still_takes_a_condition_after_a_compile_has_run_it():
    def model(x):
        return torch.cond(x.mean() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))

    torch.compiler.reset()
    check(model, *CALLS, inputs=[ranged(((1, 3, 6), 4))])


def test_nested_branches_with_several_results_hide_the_nans_of_the_other():
    def inner(x):
        return torch.cond(x.shape[0] > 3, lambda y: y.view(-1) * 2, lambda y: y.flatten() + 1, (x,))

    def model(x):
        return torch.cond(
            x.sum().reshape(1) > 0,
            lambda y: (y.sum().log(), inner(y)),
            lambda y: (y.sum().neg().sqrt(), y.new_tensor([3.0]) * y.flatten()),
            (x,),
        )

    check(model, *CALLS, inputs=ROWS)


def test_a_condition_that_the_profiles_decide_drops_the_other_branch():
    def model(x):
        return torch.cond(x.shape[0] < 9, lambda y: y.sin(), lambda y: y.lgamma(), (x,))

    check(model, *CALLS, inputs=ROWS)


@pytest.mark.parametrize("check_indices", [False, True])
def test_an_index_that_the_condition_guards(check_indices):
    def model(x, i):
        return torch.cond(i.max() < 3, lambda y, j: y[j], lambda y, j: y[j - 3], (x, i))

    calls = [(torch.randn(3, 4), torch.tensor(i)) for i in ([2, -1], [5, 4])]
    fast = check(model, *calls, check_indices=check_indices)
    if check_indices:
        with pytest.raises(IndexError, match="Index 4"):
            fast(torch.randn(3, 4, device=DEVICE), torch.tensor([7, 4], device=DEVICE))


def test_a_branch_that_needs_pytorch_keeps_the_whole_there():
    def model(x):
        return torch.cond(x.sum() > 0, lambda y: y.abs().lgamma(), lambda y: y * 2, (x,))

    assert check(model, *CALLS, inputs=ROWS, fallbacks=1).report.fallback_ops == ["cond"]


def test_it_can_be_left_to_pytorch():
    def model(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (x,))

    check(model, *CALLS[:2], fallbacks=1, torch_executed_ops={torch.ops.aten.sin})
