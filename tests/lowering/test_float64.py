"""`truncate_double` computes float64 ops in the engine, and keeps the types that a caller sees."""

import copy

import torch
from harness import DEVICE, check, compile_model, on_device, ranged
from torch import nn


def assert_close_in_float32(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_tables_between_float32_ops():
    def model(x):
        steps = torch.arange(x.shape[0], dtype=torch.float64, device=x.device)
        angles = torch.outer(steps, 0.1 ** torch.arange(4, dtype=torch.float64, device=x.device))
        largest, where = (x.double() * angles.cos()).max(-1)
        return largest.float(), where

    calls = [(torch.randn(rows, 4),) for rows in (2, 9)]
    fast = check(model, *calls, inputs=[ranged(((2, 4, 9), 4))], truncate_double=True)
    assert fast.artifact.program.is_one_engine


@torch.no_grad()
def test_inputs_outputs_and_buffers_keep_their_types():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += self.layer(x).sum(0)
            x.mul_(2)
            return self.total * x, x > 0

    model, x = Running().to(DEVICE, torch.float64), on_device(torch.randn(3, 4).double())
    eager = copy.deepcopy(model)
    fast = compile_model(model, [x], truncate_double=True, require_full_compilation=True)
    ours, theirs = x.clone(), x.clone()
    for _ in range(2):
        assert_close_in_float32((fast(ours), ours), (eager(theirs), theirs))
        assert_close_in_float32(fast.get_buffer("total"), eager.total)


def test_the_least_float64_still_serves_as_a_finite_mask():
    least = torch.finfo(torch.float64).min
    table = torch.tensor([least] * 4, dtype=torch.float64, device=DEVICE)

    def model(x):
        masks = x.double().masked_fill(x < 9, least), table.where(x < 9, x)
        return [mask.softmax(-1).float() for mask in masks]

    check(model, (torch.randn(3, 4),), truncate_double=True)


def test_bits_and_returned_views_are_left_alone():
    def model(x, y):
        return x.view(torch.int64) + 1, x[1:], y.sin()

    call = on_device((torch.randn(4).double(), torch.randn(4)))
    fast = check(model, call, truncate_double=True, fallbacks=1)
    assert fast(*call)[1].data_ptr() == call[0][1:].data_ptr()
