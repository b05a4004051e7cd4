"""Python that export rejects, drops or traces at one size compiles, or is refused by its line."""

import copy

import pytest
import torch
from backend_harness import lazy
from harness import DEVICE, assert_close, check, compile_model, on_device, ranged
from torch import nn

from trtcompile import TrtCompileError
from trtcompile.torch_internals import FakeTensor

ROWS = ranged(((1, 3, 40), 4))
CALLS = [(torch.rand(rows, 4),) for rows in (1, 3, 40)]


class Model(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.layer = step, nn.Linear(4, 4)
        self.total, self.flag = nn.Buffer(torch.ones(4)), nn.Buffer(torch.tensor([1]))

    def forward(self, x):
        return self.step(self, x)


def test_len_keeps_an_axis_dynamic():
    check(Model(lambda m, x: m.layer(x).view(len(x), 2, 2) / len(x)), *CALLS, inputs=[ROWS])
    assert "len" not in globals()


def test_int_of_a_size_is_named_by_its_line():
    with pytest.raises(TrtCompileError, match=r"test_idioms.py:\d+.*sym_int"):
        compile_model(lambda x: x / int(2 * x.shape[0]), [ROWS])


def through_data(m, x):
    m.total.data.mul_(0.5).add_(x.data.sum(0))
    return m.layer(x) + m.total + m.layer.bias.data


def test_data_is_read_and_written_in_place():
    def step(m, x):
        m.total.data = m.total.data.to(x.device)
        return through_data(m, x)

    check(Model(step), *CALLS, inputs=[ROWS])


def test_data_under_torch_compile(watch):
    model = Model(through_data).to(DEVICE)
    fast, eager = lazy(model), copy.deepcopy(model)
    for _ in range(2):
        watch.check(fast, eager, *on_device(CALLS[1]))
    assert_close(model.total, eager.total)


def test_an_assignment_to_data_is_refused():
    def step(m, x):
        m.total.data = m.total + x.sum(0)
        return x + m.total

    with pytest.raises(TrtCompileError, match=r"assigns to a tensor's .data at .*test_idioms"):
        compile_model(Model(step), [ROWS])
    assert "data" not in vars(FakeTensor)


def test_a_transformer_takes_a_causal_mask_without_a_hint():
    def step(m, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[0], x.device)
        return m.layer(x, x, src_mask=mask, tgt_mask=mask)

    model = Model(step)
    model.layer = nn.Transformer(4, 2, 1, 1, 4, batch_first=True)
    check(model.eval(), CALLS[1])


def asserting(m, x):
    assert (x >= 0).all()
    return m.layer(x)


def raising(m, x):
    if x.ndim == 2 and (x < 0).any():
        raise ValueError(f"the least is {x.min()}")
    return m.layer(x)


@pytest.mark.parametrize("step", [asserting, raising])
def test_a_test_that_raises_is_made_at_each_call(step):
    fast = check(Model(step), *CALLS, inputs=[ROWS], fallbacks=None)
    assert not any("linear" in op for op in fast.report.fallback_ops)
    with pytest.raises(RuntimeError, match=r"fail the model's test at .*test_idioms"):
        fast(-torch.ones(2, 4, device=DEVICE))


def by_flag(m, x):
    return m.layer(x) if m.flag[0] == 1 else x * 2


@pytest.mark.parametrize("flag", [0, 1])
def test_a_branch_on_weights_is_decided_once(flag):
    model = Model(by_flag)
    model.flag.fill_(flag)
    check(model, *CALLS, inputs=[ROWS])


def test_a_refit_cannot_change_such_a_branch():
    model, other = Model(by_flag), Model(by_flag).to(DEVICE)
    fast, (x,) = compile_model(model, [ROWS], refittable=True), on_device(CALLS[1])
    fast.refit(other)
    assert_close(fast(x), other(x).detach())
    other.flag.zero_()
    with pytest.raises(TrtCompileError, match="flag"):
        fast.refit(other)


def by_input(m, x):
    return x.clamp(-9, 9) if not x.isfinite().all() else m.layer(x)


def by_state(m, x):
    m.flag += 1
    return x * 2 if m.flag > 3 else m.layer(x)


def by_size(m, x):
    return x * 2 if torch.ones(x.shape[0], device=x.device).sum() > 9 else m.layer(x)


def raising_sometimes(m, x):
    if x.isnan().any() and x.max() > -9:
        raise ValueError
    return m.layer(x)


@pytest.mark.parametrize("step", [by_input, by_state, by_size, raising_sometimes])
def test_a_branch_that_a_call_can_change_is_refused_by_its_line(step):
    with pytest.raises(
        TrtCompileError, match=r"values of a tensor at .*test_idioms.py:\d+, `.*if "
    ):
        compile_model(Model(step), [ROWS])
    assert "__bool__" not in vars(FakeTensor)
