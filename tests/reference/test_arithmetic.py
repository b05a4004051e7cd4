"""Pointwise layers, reductions, products, normalization and quantization."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from trtcompile.errors import TensorRTError
from trtcompile.target.library import trt


@pytest.mark.parametrize(
    ("op", "x", "y", "expected"),
    [
        ("DIV", [-7, 7], [2, -2], [-3, -3]),
        ("FLOOR_DIV", [-7, 7], [2, 2], [-4, 3]),
        ("FLOOR_DIV", [1.0], [0.1], [10]),
        ("POW", [-2], [3], [-8]),
        ("XOR", [True, False], [True], [False, True]),
    ],
)
def test_elementwise(net, op, x, y, expected):
    op = getattr(trt.ElementWiseOperation, op)
    assert net.run(net.add_elementwise(net.input(x), net.input(y), op)).tolist() == expected


def test_halves_round_between_layers_but_not_inside_one(net):
    big, one = net.input([2048], torch.half), net.constant([1], torch.half)
    once = net.add_elementwise(big, one, trt.ElementWiseOperation.SUM)
    twice = net.add_elementwise(once.get_output(0), one, trt.ElementWiseOperation.SUM)
    total = net.add_reduce(net.input([2048, 1, 1], torch.half), trt.ReduceOperation.SUM, 1, False)
    assert [x.item() for x in net.run(twice, total)] == [2048, 2050]


@pytest.mark.parametrize("op", trt.UnaryOperation.__members__)
def test_unary(net, op):
    special = {"RECIP": 0.4, "NEG": -2.5, "ABS": 2.5, "SIGN": 1, "ROUND": 2, "NOT": False}
    x = True if op == "NOT" else 0.5 if op in ("ASIN", "ACOS", "ATANH") else 2.5
    expected = special[op] if op in special else getattr(math, op.lower())(x)
    result = net.run(net.add_unary(net.input([x]), getattr(trt.UnaryOperation, op)))
    assert result.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "x", "expected"),
    [
        ("LEAKY_RELU", [-2, 1], [-1, 1]),
        ("ELU", [-math.inf, 1], [-0.5, 1]),
        ("SELU", [-math.inf, 1], [-1, 2]),
        ("SOFTSIGN", [-1, 3], [-0.5, 0.75]),
        ("SOFTPLUS", [0, 50], [0.5 * math.log(2), math.inf]),
        ("CLIP", [0, 1, 3], [0.5, 1, 2]),
        ("HARD_SIGMOID", [-5, -3, 0], [0, 0.5, 1]),
        ("SCALED_TANH", [1], [0.5 * math.tanh(2)]),
        ("THRESHOLDED_RELU", [0.5, 1], [0, 1]),
    ],
)
def test_activation_parameters(net, kind, x, expected):
    layer = net.add_activation(net.input(x, torch.float32), getattr(trt.ActivationType, kind))
    layer.alpha, layer.beta = 0.5, 2
    assert net.run(layer).tolist() == pytest.approx(expected)


def test_parametric_relu(net):
    layer = net.add_parametric_relu(net.input([[-2.0, 2.0]]), net.constant([[0.25]]))
    assert net.run(layer).tolist() == [[-0.5, 2]]


@pytest.mark.parametrize(
    ("op", "expected", "empty"),
    [
        ("SUM", -7, 0),
        ("PROD", 10, 1),
        ("AVG", -3, math.nan),
        ("MAX", -2, -math.inf),
        ("MIN", -5, math.inf),
    ],
)
def test_reductions_keep_the_dtype_and_accept_no_elements(net, op, expected, empty):
    op = getattr(trt.ReduceOperation, op)
    whole = net.add_reduce(net.input([[[-2]], [[-5]]], torch.int32), op, 0b101, True)
    nothing = net.add_reduce(net.input(torch.ones(0)), op, 1, False)
    expected = [torch.tensor([[[expected]]], dtype=torch.int32), torch.tensor(float(empty))]
    assert_close(net.run(whole, nothing), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("exclusive", "reverse", "expected"),
    [(False, False, [1, 3, 7]), (True, False, [0, 1, 3]), (True, True, [6, 4, 0])],
)
def test_cumulative(net, exclusive, reverse, expected):
    x, axis = net.input([[1], [2], [4]], torch.int32), net.constant(0)
    layer = net.add_cumulative(x, axis, trt.CumulativeOperation.SUM, exclusive, reverse)
    assert net.run(layer).flatten().tolist() == expected


def test_softmax_takes_a_bit_mask(net):
    layer = net.add_softmax(net.input(torch.zeros(2, 1, 4)))
    layer.axes = 0b100
    assert net.run(layer).unique().tolist() == [0.25]


def test_products(net):
    op, rows = trt.MatrixOperation, net.input([[1.0, 2.0], [3.0, 4.0]])
    transposed = net.add_matrix_multiply(rows, op.TRANSPOSE, net.input([1.0, 10.0]), op.VECTOR)
    dots = net.add_matrix_multiply(rows, op.VECTOR, rows, op.VECTOR)
    results = net.run(transposed, dots, net.add_einsum([rows, rows], "ij,ij->j"))
    assert [x.tolist() for x in results] == [[31, 42], [5, 25], [10, 20]]


@pytest.mark.parametrize(("groups", "as_torch"), [(1, 4), (2, 2), (4, 4)])
def test_one_group_over_spatial_axes_is_an_instance_norm(net, groups, as_torch):
    x, scale = torch.arange(24.0).reshape(2, 4, 3).sin(), torch.arange(4.0)
    affine = net.constant(scale.reshape(1, 4, 1))
    layer = net.add_normalization_v2(net.input(x), affine, affine, 0b100)
    layer.num_groups, layer.epsilon = groups, 0.25
    assert_close(net.run(layer), F.group_norm(x, as_torch, scale, scale, 0.25))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(trt.int8, [[0, 2, 127], [0, 2, -256]]), (trt.fp8, [[0.5, 1.5, 448], [0.5, 1.5, -896]])],
)
def test_quantization_rounds_to_even_and_saturates(net, dtype, expected):
    scale = net.constant([1.0, 2.0])
    down = net.add_quantize(net.input([[0.5, 1.5, 1e4], [0.5, 1.5, -1e4]]), scale, dtype)
    up = net.add_dequantize(down.get_output(0), scale, trt.float32)
    down.axis = up.axis = 0
    assert net.run(up).tolist() == expected


def test_a_scale_must_be_positive(net):
    layer = net.add_dequantize(net.input([1], torch.int8), net.constant(0.0), trt.float32)
    with pytest.raises(TensorRTError, match="positive"):
        net.run(layer)
