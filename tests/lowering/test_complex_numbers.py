"""Complex values between real ones are computed in the engine."""

import pytest
import torch
from harness import DEVICE, check, ranged

TABLE = torch.polar(torch.ones(12, 4), torch.randn(12, 4)).to(DEVICE)


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns.view(1, x.shape[1], 1, -1)).flatten(3).type_as(x)


def computed(x):
    positions = torch.arange(x.shape[1], device=x.device).float()
    angles = torch.outer(positions, 0.5 ** torch.arange(4, device=x.device))
    return torch.polar(torch.ones_like(angles), angles)


@pytest.mark.parametrize("turns", [lambda x: TABLE[: x.shape[1]], computed])
def test_rotary_embeddings(turns):
    calls = [(torch.randn(2, length, 3, 8).half(),) for length in (2, 9)]
    inputs = [ranged((2, (2, 5, 10), 3, 8), dtype=torch.float16)]
    check(lambda x: rotated(x, turns(x)), *calls, inputs=inputs)


def test_a_complex_input_may_be_a_conjugate_view():
    x = torch.randn(2, 12, 3, 8)
    fast = check(rotated, (x, TABLE), require_full_compilation=True)
    x = x.to(DEVICE)
    torch.testing.assert_close(fast(x, TABLE.conj()), rotated(x, TABLE.conj()))


def test_arithmetic_and_movement():
    def model(x, y, rows):
        z, w = torch.complex(x, y), torch.exp(1j * y)
        first, second = (z - 2j).split([1, 3], -1)
        values = (
            z * w.conj() + x,
            1.5 - z / w + z / (1 + 2j) - w / y,
            torch.cat([second, -first], -1)[rows] * TABLE[rows],
            (z.t() @ w).sum(0),
            x.to(torch.complex64) * TABLE[:3],
        )
        return [torch.stack([each.real, each.imag, each.abs()]) for each in values], z.angle()

    check(model, (torch.randn(3, 4), torch.randn(3, 4), torch.tensor([2, 0])))


def test_complex128_needs_truncate_double():
    def model(x):
        return rotated(x.sin(), TABLE.to(torch.complex128))

    call = (torch.randn(2, 12, 3, 8),)
    assert check(model, call, engines=None, fallbacks=None).report.fallbacks
    check(model, call, truncate_double=True)


def test_what_an_fft_or_the_caller_reads_stays_complex():
    def model(x):
        z = torch.complex(x.sin(), x) * 2j
        return z, torch.fft.fft(z).real, z.abs()

    fast = check(model, (torch.randn(3, 4),), fallbacks=None)
    assert not any("abs" in op for op in fast.report.fallback_ops)


def test_integers_that_are_joined_to_complex_numbers_have_no_imaginary_part():
    def model(x, counts):
        return torch.cat([torch.complex(x, x.sin()), counts]).imag + 1

    check(model, (torch.randn(3), torch.tensor([2, 5])), engines=None, fallbacks=None)
