"""Recurrent layers match eager, written out for short sequences and as a loop for long ones."""

import pytest
import torch
from harness import check, compile_model, ranged
from torch import nn

from trtcompile.network.loops import MAX_UNROLLED

LONG = MAX_UNROLLED + 3

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize(
    ("kind", "length", "settings"),
    [
        (nn.LSTM, LONG, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
        (nn.LSTM, 3, {"proj_size": 3, "bias": False, "batch_first": True}),
        (nn.LSTM, LONG, {"proj_size": 3}),
        (nn.GRU, LONG, {"num_layers": 2, "batch_first": True}),
        (nn.GRU, 3, {"bias": False, "bidirectional": True}),
        (nn.RNN, LONG, {"nonlinearity": "relu", "num_layers": 2}),
    ],
)
def test_fixed_length(kind, settings, length):
    shape = (2, length, 4) if settings.get("batch_first") else (length, 2, 4)
    check(kind(4, 6, **settings).eval(), (torch.randn(shape),))


def test_varying_length_and_batch_with_a_given_state():
    def call(length, batch):
        return torch.randn(length, batch, 4), tuple(torch.randn(2, 2, batch, 6))

    batches = (2, 3, 4)
    inputs = [
        ranged((1, 1, 4), ((1, 5, 500), batches, 4)),
        (ranged((2, 1, 6), (2, batches, 6)),) * 2,
    ]
    calls = call(1, 1), call(1, 2), call(4, 3), call(40, 4)
    check(nn.LSTM(4, 6, bidirectional=True).eval(), *calls, inputs=inputs)


def test_a_long_sequence_makes_no_larger_plan():
    """One row of six features is also what the builder never finishes without padding."""
    model = nn.GRU(4, 6).half().eval()
    short, long = (check(model, (torch.randn(n, 4).half(),)).engines[0].plan for n in (33, 129))
    assert len(long) < 1.2 * len(short)


def test_half_precision_is_checked_without_a_repair():
    check(nn.LSTM(8, 16).half().eval(), (torch.randn(LONG, 2, 8).half(),), verify=True)


@pytest.mark.gpu
def test_the_tf32_of_cudnn_raises_no_false_alarm(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    fast = compile_model(nn.LSTM(64, 128).eval(), [torch.randn(LONG, 8, 64)])
    assert fast.engines[0].checked_on


@pytest.mark.parametrize(("kind", "bias"), [(nn.LSTMCell, True), (nn.GRUCell, False)])
def test_cells(kind, bias):
    class TwoSteps(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = kind(4, 6, bias)

        def forward(self, x):
            return self.cell(x[1], self.cell(x[0]))

    calls = [(torch.randn(2, batch, 4),) for batch in (2, 5)]
    check(TwoSteps(), *calls, inputs=[ranged((2, (2, 3, 5), 4))])


def test_dropout_between_layers_in_training_stays_in_pytorch():
    model = nn.Sequential(nn.Tanh(), nn.GRU(4, 4, 2, dropout=1.0))
    with pytest.warns(match="training mode"):
        fast = check(model, (torch.randn(3, 2, 4),), fallbacks=1)
    assert fast.report.fallbacks[0].reason == "it is random"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_varying_length_outlasts_a_second_trace_and_truncation(dtype):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.RNN(4, 8, batch_first=True)

        def forward(self, x):
            x = x.clone()
            x[..., 0].zero_()
            return self.rnn(x)[0].half()

    calls = [(torch.randn(2, length, 4, dtype=dtype),) for length in (3, 9)]
    inputs = [ranged((2, (2, 5, 9), 4), dtype=dtype)]
    check(Masked().to(dtype).eval(), *calls, inputs=inputs, truncate_double=True)
