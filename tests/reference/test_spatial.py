"""Convolution, pooling and resampling follow TensorRT's padding and coordinate rules."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from trtcompile.errors import TensorRTError
from trtcompile.target.library import trt


def row(*values):
    return torch.tensor(values, dtype=torch.float32).reshape(1, 1, 1, -1)


def slide(layer, mode, stride, pre=0, post=0):
    layer.stride_nd, layer.pre_padding, layer.post_padding = (1, stride), (0, pre), (0, post)
    layer.padding_mode = getattr(trt.PaddingMode, mode)


@pytest.mark.parametrize(
    ("add", "window", "expected"),
    [
        ("add_convolution_nd", ("EXPLICIT_ROUND_DOWN", 1, 1, 0), [10, 21, 32]),
        ("add_convolution_nd", ("EXPLICIT_ROUND_UP", 2), [21, 3]),
        ("add_convolution_nd", ("SAME_UPPER", 1), [21, 32, 3]),
        ("add_convolution_nd", ("SAME_LOWER", 2), [10, 32]),
        ("add_deconvolution_nd", ("EXPLICIT_ROUND_DOWN", 2, 1, 2), [10, 2, 20]),
        ("add_deconvolution_nd", ("SAME_UPPER", 1), [1, 12, 23]),
    ],
)
def test_convolution_padding(net, add, window, expected):
    kernel = row(1, 10)
    layer = getattr(net, add)(net.input(row(1, 2, 3)), 1, (1, 2), net.borrow(kernel))
    net.weights[layer.name] = [kernel]
    slide(layer, *window)
    assert_close(net.run(layer), row(*expected))


def test_grouped_dilated_convolution_with_the_kernel_as_an_input(net):
    x, bias = torch.arange(6).reshape(1, 2, 1, 3).bfloat16(), torch.tensor([10, 20]).bfloat16()
    layer = net.add_convolution_nd(net.input(x), 2, (1, 2), trt.Weights(), net.borrow(bias))
    layer.set_input(1, net.input([[[[1, 1]]], [[[1, 2]]]], torch.bfloat16))
    layer.num_groups, layer.dilation_nd = 2, (1, 2)
    net.weights[layer.name] = [bias]
    assert net.run(layer).flatten().tolist() == [12, 33]


@pytest.mark.parametrize(
    ("kind", "excludes", "window", "expected"),
    [
        ("AVERAGE", True, ("EXPLICIT_ROUND_UP", 2, 1), [-2, -5, -8]),
        ("AVERAGE", False, ("EXPLICIT_ROUND_UP", 2, 1), [-1, -5, -8]),
        ("MAX", True, ("SAME_UPPER", 1), [-2, -4, -6, -8]),
        # Unlike torch's ceil_mode, TensorRT keeps a window that starts beyond the input.
        ("MAX", True, ("EXPLICIT_ROUND_UP", 3, 1, 1), [-2, -6, -math.inf]),
    ],
)
def test_pooling(net, kind, excludes, window, expected):
    x = net.input(row(-2, -4, -6, -8))
    layer = net.add_pooling_nd(x, getattr(trt.PoolingType, kind), (1, 2))
    layer.average_count_excludes_padding = excludes
    slide(layer, *window)
    assert_close(net.run(layer), row(*expected))


def resize(net, x, shape, mode, transformation):
    layer = net.add_resize(net.input(x))
    layer.set_input(1, net.constant(shape))
    layer.resize_mode = getattr(trt.InterpolationMode, mode)
    layer.coordinate_transformation = getattr(trt.ResizeCoordinateTransformation, transformation)
    return layer


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("FLOOR", [0, 0, 0, 0, 1]),
        ("HALF_DOWN", [0, 0, 0, 1, 1]),
        ("HALF_UP", [0, 0, 1, 1, 1]),
        ("CEIL", [0, 1, 1, 1, 1]),
    ],
)
def test_nearest_rounding(net, rounding, expected):
    layer = resize(net, row(0, 1), (1, 1, 1, 5), "NEAREST", "ALIGN_CORNERS")
    layer.nearest_rounding = getattr(trt.ResizeRoundMode, rounding)
    assert_close(net.run(layer), row(*expected))


@pytest.mark.parametrize("mode", ["LINEAR", "CUBIC"])
@pytest.mark.parametrize("corners", [False, True])
def test_interpolation_agrees_with_torch(net, mode, corners):
    x = torch.arange(20.0).reshape(1, 1, 4, 5).sin()
    layer = resize(net, x, (1, 1, 7, 3), mode, "ALIGN_CORNERS" if corners else "HALF_PIXEL")
    expected = F.interpolate(x, (7, 3), mode=f"bi{mode.lower()}", align_corners=corners)
    assert_close(net.run(layer), expected)


@pytest.mark.parametrize(("selector", "expected"), [("FORMULA", 2), ("UPPER", 1)])
def test_single_pixel_selector(net, selector, expected):
    layer = resize(net, row(1, 3), (1, 1, 1, 1), "LINEAR", "HALF_PIXEL")
    layer.selector_for_single_pixel = getattr(trt.ResizeSelector, selector)
    assert net.run(layer).item() == expected


def test_exclude_outside_renormalizes(net):
    layer = resize(net, row(0, 1), (1, 1, 1, 4), "CUBIC", "ASYMMETRIC")
    layer.exclude_outside = 1
    assert_close(net.run(layer), row(0, 0.5, 1, 19 / 16))


def test_scales_only_choose_the_size(net):
    layer = net.add_resize(net.input(row(0, 3)))
    layer.scales, layer.resize_mode = [1, 1, 1, 1.9], trt.InterpolationMode.LINEAR
    assert_close(net.run(layer), row(0, 2, 3))


def test_outer_axes_cannot_be_resized(net):
    layer = net.add_resize(net.input(row(0, 1), dynamic=[0]))
    layer.set_input(1, net.constant([2, 1, 1, 2]))
    with pytest.raises(TensorRTError, match="last 3 axes"):
        net.run(layer)


@pytest.mark.parametrize(("mode", "outside"), [("FILL", 0), ("CLAMP", 4), ("REFLECT", 2)])
def test_grid_sample(net, mode, outside):
    layer = net.add_grid_sample(net.input(row(2, 4)), net.input([[[[0.0, 0.0], [3.0, 0.0]]]]))
    layer.sample_mode, layer.align_corners = getattr(trt.SampleMode, mode), True
    assert_close(net.run(layer), row(3, outside))
