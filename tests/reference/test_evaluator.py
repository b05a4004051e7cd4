"""The evaluator's contract: order, aliasing, checks and errors."""

import weakref
from dataclasses import replace

import pytest
import torch

from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.reference.rules import RULES
from trtcompile.target.library import trt

Op = trt.ElementWiseOperation


def test_every_rule_names_a_real_layer_class_and_its_attributes():
    for layer_type, rule in RULES.items():
        assert layer_type in trt.LayerType.__members__
        owner = trt.IAttention if "ATTENTION" in layer_type else getattr(trt, rule.layer_class)
        assert set(rule.attributes) - {"dtype", "declared"} <= set(dir(owner)), layer_type


def test_outputs_are_fresh_and_contiguous(net):
    x, weight = net.input([[1.0, 2.0], [3.0, 4.0]]), torch.ones(2)
    transposed = net.add_shuffle(x)
    transposed.first_transpose = (1, 0)
    outputs = net.run(transposed, net.add_identity(x), net.add_identity(net.constant(weight)))
    assert outputs[0].tolist() == [[1, 3], [2, 4]]
    assert all(output.is_contiguous() for output in outputs)
    assert len({t.data_ptr() for t in (*outputs, net.inputs["input0"], weight)}) == 5


def test_a_layer_may_read_a_later_one(net):
    shuffle = net.add_shuffle(net.input([1, 2, 3, 4]))
    shuffle.set_input(1, net.constant([2, -1]))
    assert net.run(shuffle).tolist() == [[1, 2], [3, 4]]


def test_a_chain_deeper_than_the_recursion_limit(net):
    one = net.input([1])
    layer = net.add_identity(one)
    for _ in range(1500):
        layer = net.add_elementwise(layer.get_output(0), one, Op.SUM)
    assert net.run(layer).tolist() == [1501]


def test_intermediates_are_freed_after_their_last_use(net, monkeypatch):
    results, alive = [], []

    def negate(x, *, op):
        alive.append(sum(result() is not None for result in results))
        results.append(weakref.ref(y := -x))
        return y

    monkeypatch.setitem(RULES, "UNARY", replace(RULES["UNARY"], function=negate))
    layer = net.add_identity(net.input([1.0]))
    for _ in range(4):
        layer = net.add_unary(layer.get_output(0), trt.UnaryOperation.NEG)
    net.run(layer)
    assert alive == [0, 1, 1, 1]


def test_an_unknown_layer_is_named_only_if_it_is_needed(net):
    x = net.input(torch.ones(1, 3, 2, 2))
    unknown = net.add_lrn(x, 3, 1.0, 1.0, 1.0)
    unknown.name = "local"
    assert net.run(net.add_identity(x)).shape == (1, 3, 2, 2)
    with pytest.raises(TrtCompileError, match="LRN layer 'local'"):
        net.run(unknown)


def test_a_shape_mismatch_names_the_layer(net):
    x, y = net.input([1, 2], dynamic=[0]), net.input([1, 2, 3], dynamic=[0])
    layer = net.add_elementwise(x, y, Op.SUM)
    layer.name = "residual"
    with pytest.raises(TensorRTError, match=r"'residual' failed on \(int64\[2\], int64\[3\]\)"):
        net.run(layer)


@pytest.mark.parametrize("wrong", [torch.ones(3), torch.ones(2, 1), torch.ones(2).half()])
def test_results_are_checked_against_what_tensorrt_inferred(net, wrong):
    layer = net.add_identity(net.constant([1.0, 2.0]))
    net.weights = dict.fromkeys(net.weights, (wrong,))
    with pytest.raises(TensorRTError, match=r"TensorRT inferred float32\[2\]"):
        net.run(layer)


@pytest.mark.parametrize("inputs", [{}, {"input0": torch.ones(3)}, {"input0": torch.arange(2)}])
def test_inputs_are_checked(net, inputs):
    evaluator = net.evaluator(net.add_identity(net.input([1.0, 2.0])))
    with pytest.raises(TensorRTError, match=r"'input0' must be float32\[2\]"):
        evaluator(inputs)


def test_axes_of_one_name_must_be_equal_even_if_they_broadcast(net):
    x, y = net.input([1], dynamic=[0]), net.input([1, 2], dynamic=[0])
    x.set_dimension_name(0, "tokens")
    y.set_dimension_name(0, "tokens")
    with pytest.raises(TensorRTError, match="must equal axis 0 of input 'input0'"):
        net.run(net.add_elementwise(x, y, Op.SUM))


def test_assertions_run_although_they_reach_no_output(net):
    x = net.input([1, 2], dynamic=[0])
    fits = net.add_elementwise(net.add_shape(x).get_output(0), net.constant([3]), Op.LESS)
    net.add_assertion(fits.get_output(0), "too long")
    evaluator = net.evaluator(net.add_identity(x))
    with pytest.raises(TensorRTError, match="too long"):
        evaluator({"input0": torch.arange(3)})
    assert evaluator(net.inputs)[0].tolist() == [1, 2]


def test_the_callers_autocast_and_autograd_do_not_reach_in(net):
    x, plain = net.input(torch.tensor([[257.0]], requires_grad=True)), trt.MatrixOperation.NONE
    with torch.autocast("cpu"):
        result = net.run(net.add_matrix_multiply(x, plain, x, plain))
    assert result.item() == 257 * 257
    assert not result.requires_grad
