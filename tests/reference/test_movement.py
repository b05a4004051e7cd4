"""Shuffle, slice, fill and their kin follow TensorRT's rules."""

import pytest
import torch

from trtcompile.errors import TensorRTError
from trtcompile.target.library import trt


@pytest.mark.parametrize(("placeholder", "expected"), [(True, (3, 4, 0)), (False, (0, 4, 0))])
def test_zero_in_a_reshape(net, placeholder, expected):
    layer = net.add_shuffle(net.input(torch.ones(3, 2, 0)))
    layer.reshape_dims, layer.zero_is_placeholder = (0, 4, 0), placeholder
    assert net.run(layer).shape == expected


def test_shuffle_transposes_then_reshapes_then_transposes(net):
    layer = net.add_shuffle(net.input(torch.arange(6).reshape(2, 1, 3)))
    layer.first_transpose, layer.reshape_dims, layer.second_transpose = (2, 1, 0), (0, -1), (1, 0)
    assert net.run(layer).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("mode", "start", "size", "stride", "expected"),
    [
        ("STRICT_BOUNDS", 0, 2, 2, [1, 3]),
        ("STRICT_BOUNDS", 2, 3, -1, [3, 2, 1]),
        ("STRICT_BOUNDS", 1, 4, 0, [2, 2, 2, 2]),
        ("STRICT_BOUNDS", 3, 0, 1, []),
        ("WRAP", -2, 7, 1, [2, 3, 1, 2, 3, 1, 2]),
        ("CLAMP", -2, 7, 1, [1, 1, 1, 2, 3, 3, 3]),
        ("REFLECT", -3, 9, 1, [2, 3, 2, 1, 2, 3, 2, 1, 2]),
        ("FILL", -2, 7, 1, [0, 0, 1, 2, 3, 0, 0]),
    ],
)
def test_slice(net, mode, start, size, stride, expected):
    layer = net.add_slice(net.input([1, 2, 3]), (start,), (size,), (stride,))
    layer.mode = getattr(trt.SampleMode, mode)
    assert net.run(layer).tolist() == expected


def test_slice_with_everything_from_tensors(net):
    layer = net.add_slice(net.input([[1, 2], [3, 4]]), (), (), ())
    layer.mode = trt.SampleMode.FILL
    for index, value in enumerate([[2], [3], [-1], 9, [1]], 1):
        layer.set_input(index, net.constant(value))
    assert net.run(layer).tolist() == [[9, 2, 1], [9, 4, 3]]


@pytest.mark.parametrize("start", [-1, 2])
def test_a_strict_slice_neither_clamps_nor_wraps(net, start):
    layer = net.add_slice(net.input([1, 2, 3], dynamic=[0]), (0,), (2,), (1,))
    layer.set_input(1, net.input([start]))
    layer.name = "window"
    with pytest.raises(TensorRTError, match=r"'window'.*out of bounds on axis 0"):
        net.run(layer)


def test_squeeze_needs_size_one(net):
    layer = net.add_squeeze(net.input([[1, 2]], dynamic=[1]), net.constant([1]))
    with pytest.raises(TensorRTError, match="must have size 1"):
        net.run(layer)


def test_unsqueeze_counts_axes_in_the_output(net):
    wide = net.add_unsqueeze(net.input(torch.ones(2, 3)), net.constant([-1, 2, 0]))
    narrow = net.add_squeeze(wide.get_output(0), net.constant([0, -1]))
    assert [x.shape for x in net.run(wide, narrow)] == [(1, 2, 1, 3, 1), (2, 1, 3)]


def test_select_and_concatenation(net):
    chosen = net.add_select(net.input([True, False]), net.input([1]), net.input([2, 3]))
    assert net.run(net.add_concatenation([chosen.get_output(0)] * 2)).tolist() == [1, 3, 1, 3]


def test_a_cast_to_integers_truncates(net):
    assert net.run(net.add_cast(net.input([-1.7, 1.7]), trt.int32)).tolist() == [-1, 1]


def test_linspace_from_attributes_keeps_every_bit(net):
    layer = net.add_fill((2,), trt.FillOperation.LINSPACE, trt.int64)
    layer.alpha, layer.beta = 2**60 + 1, 2
    assert net.run(layer).tolist() == [2**60 + 1, 2**60 + 3]


def test_linspace_has_a_step_for_each_axis(net):
    layer = net.add_fill((), trt.FillOperation.LINSPACE, trt.float32)
    for index, value in enumerate([[2, 3], 0.5, [10.0, -1.0]]):
        layer.set_input(index, net.constant(value))
    assert net.run(layer).tolist() == [[0.5, -0.5, -1.5], [10.5, 9.5, 8.5]]
