"""No kernel reads an operand before the kernel that writes it has finished.

Such a read finds the last call's value, so only inputs that change from call to call show it.
"""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_close, compile_model, ranged
from torch import nn

from trtcompile.network.workarounds import races

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


class Block(nn.Module):
    def __init__(self, combine, layer):
        super().__init__()
        self.combine, self.layers = combine, nn.ModuleList(layer() for _ in range(3))

    def forward(self, x):
        return self.combine(x, *self.layers).relu()


def conv():
    return nn.Conv2d(512, 512, 1)


def shortcut(x, a, b, c):
    return b(a(x).relu()) + c(x)


def own_input(x, a, b, c):
    y = F.gelu(a(x)).sigmoid().tanh()  # a slow ending widens the window
    return b(y) + y


def idle_pool(x, a, b, c):
    y = F.avg_pool2d(F.gelu(a(x)).sigmoid().tanh(), 1)  # which the builder removes
    return b(y) + y


def idle_sum(x, a, b, c):
    y = F.gelu(a(x)).sigmoid().tanh()[None].sum(0)  # which the guard takes for a kernel
    return b(y) + y


def residuals(x, a, b, c):
    y = a(x).relu()
    return c(b(y).relu()) + y


@pytest.fixture
def tf32(monkeypatch):
    """Exact float32 has sums of its own."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize(
    ("combine", "copies"), [(shortcut, 2), (own_input, 2), (idle_pool, 2), (residuals, 0)]
)
def test_only_operands_that_could_race_are_copied(monkeypatch, tf32, combine, copies):
    copied, unfused = [], races.unfused
    monkeypatch.setattr(races, "unfused", lambda x: copied.append(x) or unfused(x))
    compile_model(Block(combine, lambda: nn.Conv2d(8, 8, 1)), [torch.randn(2, 8, 4, 4)])
    assert len(copied) == copies


def test_branches_for_other_profiles_do_not_race(monkeypatch):
    """Attention has a product for one query and another for several, and then one reader."""

    class Attention(nn.Linear):
        def forward(self, x, memory):
            return super().forward(F.scaled_dot_product_attention(x, memory, memory))

    copied, unfused = [], races.unfused
    monkeypatch.setattr(races, "unfused", lambda x: copied.append(x) or unfused(x))
    inputs = [ranged((1, 1, 8), (1, (2, 4, 8), 8), dtype=torch.half), torch.randn(1, 4, 8).half()]
    compile_model(Attention(8, 8).half(), inputs)
    assert not copied


@pytest.mark.gpu
@dtypes
@pytest.mark.parametrize(
    ("combine", "layer", "shape"),
    [
        (shortcut, conv, (4, 512, 12, 13)),
        (own_input, conv, (4, 512, 12, 13)),
        (idle_pool, conv, (4, 512, 12, 13)),
        (idle_sum, conv, (4, 512, 12, 13)),
        (own_input, lambda: nn.Linear(512, 512), (512, 512)),
    ],
)
@torch.no_grad()
def test_no_call_sees_the_one_before(dtype, combine, layer, shape):
    model = Block(combine, layer).to(DEVICE, dtype)
    x = torch.randn(shape, dtype=dtype, device=DEVICE)
    fast = compile_model(model, [x])
    assert_close(fast(x), model(x))
    for call in range(200):
        x = torch.randn_like(x)
        assert torch.equal(fast(x), fast(x)), f"call {call}"


@pytest.mark.gpu
@pytest.mark.parametrize("runtime", ["python", "cpp"])
@torch.no_grad()
def test_no_input_is_read_while_it_is_written(tf32, runtime):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("kernels of one stream overlap only from Hopper on")
    from late_copy import late_copy

    class Residual(nn.Linear):
        def forward(self, x, y):
            return (super().forward(x) + y).relu()

    x, y = (torch.randn(1024, 1024, device=DEVICE) for _ in range(2))
    fast = compile_model(Residual(1024, 1024), [x, y], runtime=runtime, cuda_graphs=False)
    expected = fast(x, y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for call in range(6):
            assert torch.equal(fast(x, late_copy(y)), expected), f"call {call}"
