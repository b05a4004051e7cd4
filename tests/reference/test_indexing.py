"""Gather, scatter, one-hot and top-k follow TensorRT's rules, and reject the undefined."""

import pytest
import torch

from trtcompile.errors import TensorRTError
from trtcompile.target.library import trt

TABLE = [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("mode", "axis", "elementwise", "indices", "expected"),
    [
        ("DEFAULT", 1, 0, [-1, 3, -4, 0], [[3, 0, 0, 1], [6, 0, 0, 4]]),
        ("DEFAULT", 1, 0, [2**32 + 1, -(2**40)], [[2, 1], [5, 4]]),
        ("DEFAULT", 0, 0, 1, [4, 5, 6]),
        ("DEFAULT", 1, 1, [[0, 1], [2, 7]], [[1, 2], [6, 0]]),
        ("DEFAULT", 1, 1, [[2]], [[3], [6]]),
        ("ELEMENT", 1, 0, [[2, 5], [-3, 1]], [[3, 0], [4, 5]]),
        ("ND", 0, 0, [[1, 2], [0, -1], [2, 0]], [6, 3, 0]),
        ("ND", 0, 0, [[1]], [[4, 5, 6]]),
        ("ND", 0, 1, [[2], [0]], [3, 4]),
    ],
)
def test_gather_reads_zero_out_of_range(net, mode, axis, elementwise, indices, expected):
    layer = net.add_gather_v2(net.input(TABLE), net.input(indices), getattr(trt.GatherMode, mode))
    layer.num_elementwise_dims = elementwise
    if mode != "ND":
        layer.axis = axis
    assert net.run(layer).tolist() == expected


def test_a_negative_index_is_undefined_on_a_dynamic_axis(net):
    with pytest.raises(TensorRTError, match="negative index"):
        net.run(net.add_gather(net.input(TABLE, dynamic=[0]), net.input([-1]), 0))


def scatter(net, mode, indices, updates):
    operands = net.input(TABLE), net.input(indices), net.input(updates)
    return net.run(net.add_scatter(*operands, getattr(trt.ScatterMode, mode)))


@pytest.mark.parametrize(
    ("mode", "indices", "updates", "expected"),
    [
        ("ELEMENT", [[1, 0]], [[8, 9]], [[1, 9, 3], [8, 5, 6]]),
        ("ELEMENT", [[2, -1, 2**32]], [[7, 8, 9]], [[1, 2, 9], [4, 8, 6]]),
        ("ND", [[1]], [[7, 8, 9]], [[1, 2, 3], [7, 8, 9]]),
        ("ND", [[0, 1], [0, 1]], [9, 9], [[1, 9, 3], [4, 5, 6]]),
    ],
)
def test_scatter(net, mode, indices, updates, expected):
    assert scatter(net, mode, indices, updates).tolist() == expected
    assert net.inputs["input0"].tolist() == TABLE


@pytest.mark.parametrize("indices", [[[0, 1], [0, 1]], [[0, 0], [0, 3]], [[0, 0], [-1, 0]]])
def test_scatter_rejects_races_and_indices_out_of_range(net, indices):
    with pytest.raises(TensorRTError, match="undefined"):
        scatter(net, "ND", indices, [8, 9])


def test_one_hot(net):
    indices = net.input([2, 0], torch.int32)
    layer = net.add_one_hot(indices, net.constant([5.0, 7.0]), net.constant(3), 0)
    assert net.run(layer).tolist() == [[5, 7], [5, 5], [7, 5]]


@pytest.mark.parametrize(("op", "expected"), [("MAX", [1, 3]), ("MIN", [0, 2])])
def test_topk_prefers_the_lower_index(net, op, expected):
    layer = net.add_topk(net.input([[1.0, 2.0, 1.0, 2.0]]), getattr(trt.TopKOperation, op), 1, 2)
    layer.set_input(1, net.constant(2))
    values, indices = net.run(layer)
    assert (indices.dtype, indices.tolist()) == (torch.int32, [expected])
    assert values.tolist() == [[2, 2] if op == "MAX" else [1, 1]]
