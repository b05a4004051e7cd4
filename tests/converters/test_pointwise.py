"""Elementwise ops where random samples rarely reach: special values, big integers, mixed types."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, compile_model, ranged

SPECIAL = torch.tensor([math.nan, -math.inf, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 90, math.inf])


def check_each(ops, *args, rtol=1e-4, atol=0.0):
    """One engine for all. Each element is held to its own size, not to the tensor's."""
    fast = compile_model(lambda *xs: {name: op(*xs) for name, op in ops.items()}, args)
    ours = fast(*(x.to(DEVICE) for x in args))
    failures = []
    for name, op in ops.items():
        actual, expected = ours[name].cpu(), op(*args)
        exact = not expected.is_floating_point()
        try:
            tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": rtol, "atol": atol}
            torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
        except AssertionError as error:
            failures.append(f"{name}: {error}\nours: {actual}\neager: {expected}")
    assert not failures, "\n\n".join(failures)


def named(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-4), (torch.float16, 4e-3)])
def test_unary_ops_at_special_values(dtype, rtol):
    ops = named("abs sign round trunc frac ceil isnan isinf isfinite logical_not nan_to_num sqrt")
    ops |= named("rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf erfc sigmoid tanh")
    ops |= named("softplus elu mish logsigmoid relu relu6 leaky_relu hardtanh hardsigmoid", F)
    ops |= {"clamp": lambda x: x.clamp(-1, 1), "cube": lambda x: x**3, "fifth": lambda x: x**5}
    check_each(ops | {"bool": torch.Tensor.bool}, SPECIAL.to(dtype), rtol=rtol, atol=1e-6)


def test_binary_ops_at_special_values():
    ops = named("maximum minimum fmax fmin clamp_min atan2 hypot logaddexp eq ne le ge logical_and")
    check_each(ops, SPECIAL[:, None].clone(), SPECIAL, atol=1e-6)


def test_small_results_keep_their_digits():
    x = torch.logspace(-12, -0.1, 40)
    check_each(named("expm1 log1p") | {"elu": F.elu}, torch.cat([x, -x]))
    tails = {"erfc": torch.erfc, "softplus": lambda x: F.softplus(-8 * x)}
    check_each(tails, torch.linspace(0, 8, 65))


def test_logarithms_are_whole_at_powers():
    check_each({"log2": lambda x: x.log2().floor()}, 2.0 ** torch.arange(-30, 60), rtol=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_are_exact_beyond_float_precision(dtype):
    top = torch.iinfo(dtype).max
    x = torch.tensor([-top, -(2**24) - 1, -7, -6, -1, 0, 1, 6, 7, 2**24 + 1, top], dtype=dtype)
    y = torch.tensor([-top, -3, -1, 1, 2, 3, 2**24 + 3], dtype=dtype)
    ops = named("floor_divide remainder fmod bitwise_and bitwise_or bitwise_xor maximum lt eq")
    ops["trunc"] = lambda a, b: a.div(b, rounding_mode="trunc")
    ops |= {"left": torch.bitwise_left_shift, "right": torch.bitwise_right_shift}
    ops |= {"mask": lambda a, b: a & 255, "not": lambda a, b: ~a, "pow": lambda a, b: (a % 60) ** 5}
    check_each(ops, x[:, None].clone(), y)


@pytest.mark.parametrize("divisor", [0.1, -3.0, 2, 2 * math.pi])
def test_float_remainders_are_exact(divisor):
    x = torch.cat([torch.randn(200) * torch.logspace(-3, 30, 200), torch.arange(-20.0, 20)])
    ops = {"fmod": lambda x: x.fmod(divisor), "remainder": lambda x: x % divisor}
    ops["floor"] = lambda x: x.clamp(-1e4, 1e4) // divisor
    check_each(ops, torch.cat([x, SPECIAL]), rtol=0)


def test_inexact_ops_fall_back():
    def model(x, y):
        return (x + 1) % y, x.long() ** y.long()

    fast = check(model, (torch.rand(5) * 9, torch.rand(5) * 9 + 1), fallbacks=2)
    assert all("constant" in fallback.reason for fallback in fast.report.fallbacks)


def test_types_promote_as_in_torch():
    dtypes = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32]
    vectors = [torch.tensor([1, 3, 2]).to(dtype) for dtype in dtypes]

    def model(*xs):
        pairs = [*itertools.combinations(xs, 2), *((x, y[1]) for x in xs for y in xs[2::3])]
        numbers = [op for x in xs for op in (x * 2, x + 0.5, x * True, 3 / x)]
        return [(a + b, torch.maximum(a, b)) for a, b in pairs if a.dtype != torch.uint8], numbers

    check(model, tuple(vectors))


def test_numbers_are_not_rounded_to_half_precision():
    ops = {"small": lambda x: x * 1e-8, "large": lambda x: x / 1e5}
    check_each(ops, torch.tensor([6e4, -3e4], dtype=torch.float16), rtol=2e-3)


def test_sizes_are_operands():
    def model(x):
        n = x.shape[0]
        floats = x / n, x * n**-0.5, x.clamp(max=n), x.sum() * (n / 3), x.add(x, alpha=n)
        return floats, x.long() % n, x.long() // n, x > n, x.masked_fill(x > 0, n)

    calls = [(torch.randn(n).half() * 5,) for n in (1, 3, 8)]
    check(model, *calls, inputs=[ranged([(1, 4, 8)], dtype=torch.float16)])


def test_an_image_is_prepared_in_the_engine():
    def model(image):
        return image.permute(0, 3, 1, 2)[:, :, 1:].float() / 255

    calls = [(torch.randint(256, (n, 4, 5, 3), dtype=torch.uint8),) for n in (1, 3)]
    check(model, *calls, inputs=[ranged([(1, 2, 4), 4, 5, 3], dtype=torch.uint8)])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_bytes_wrap_around(dtype):
    def model(x, y):
        wrapped = (x + y).float(), x - y, (x * y) // 3, -x, ~x, x << 3, x ^ y, x + 100 > y
        moved = torch.cat([x, y]), x.max(0), x.sum(), x.sum(dtype=dtype), torch.full_like(x, 7)
        return wrapped, moved, (x.int() * 3).to(dtype).float(), x.bool(), x[:0] + 1

    every = torch.arange(256).to(dtype)
    check(model, (every, every[torch.randperm(256)]))


def test_a_wider_operand_of_bytes_wraps_as_in_eager():
    every = torch.arange(256).byte()
    check(lambda x, y: (x + 1) // y, (every, torch.tensor(300)))


def test_each_constant_divisor_gets_its_own_verdict():
    class Remainders(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.two, self.infinity = (torch.nn.Buffer(torch.tensor(x)) for x in (2.0, math.inf))

        def forward(self, x):
            return x.fmod(self.two).sin(), x.fmod(self.infinity)

    check(Remainders(), (torch.randn(4) * 5,), fallbacks=1)


@pytest.mark.parametrize("value", [True, False])
def test_where_between_equal_truths(value):
    check(lambda mask: torch.where(mask, value, value), (torch.randn(3, 4) > 0,))


def test_gelu_of_every_float16():
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    x = x[x.isfinite()].to(DEVICE)
    ours = compile_model(F.gelu, [x])(x)
    torch.testing.assert_close(ours.double(), F.gelu(x.double()), rtol=1e-3, atol=1e-4)
