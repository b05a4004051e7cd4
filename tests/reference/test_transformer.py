"""Attention, rotary embedding and the KV cache follow TensorRT's rules."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.target.library import trt


def attend(net, query, key, value, causal="NONE"):
    operands = net.input(query), net.input(key), net.input(value)
    kind = getattr(trt.CausalMaskKind, causal)
    return net.add_attention_v2(*operands, trt.AttentionNormalizationOp.SOFTMAX, kind)


def average(net, causal="NONE"):
    """Two queries that weigh the values 2, 4 and 12 equally."""
    value = torch.tensor([2.0, 4.0, 12.0]).reshape(1, 1, 3, 1)
    return attend(net, torch.zeros(1, 1, 2, 1), value, value, causal)


def test_attention_groups_heads_and_applies_no_scale(net):
    query = torch.arange(48.0).reshape(1, 4, 3, 4).sin()
    key, value = query[:, :2].cos(), query[:, 2:]
    expected = F.scaled_dot_product_attention(query, key, value, scale=1, enable_gqa=True)
    assert_close(net.run(attend(net, query, key, value)), expected)


@pytest.mark.parametrize(("causal", "expected"), [("UPPER_LEFT", [2, 3]), ("LOWER_RIGHT", [3, 6])])
def test_causal_kinds(net, causal, expected):
    assert net.run(average(net, causal)).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("on", "off"), [(True, False), (0.0, -math.inf)])
def test_a_fully_masked_row_gives_zeros(net, on, off):
    attention = average(net)
    attention.mask = net.input([[[[on, off, on], [off, off, off]]]])
    assert net.run(attention).flatten().tolist() == [7, 0]


def test_inputs_without_a_rule_are_not_ignored(net):
    attention = average(net)
    attention.key_value_lengths = net.input([2], torch.int32)
    with pytest.raises(TrtCompileError, match="only the first 4 inputs"):
        net.run(attention)


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [-3, 2, 1, 4, 5, 6]), (True, [-2, 1, 3, 4, 5, 6])]
)
def test_rotary_embedding(net, interleaved, expected):
    x = net.input(torch.arange(1.0, 7.0).reshape(1, 1, 1, 6))
    cos, sin = net.constant([[1.0, 1.0], [0.0, 1.0]]), net.constant([[0.0, 0.0], [1.0, 0.0]])
    layer = net.add_rotary_embedding(x, cos, sin, interleaved, 4)
    layer.set_input(3, net.input([[1]]))
    assert net.run(layer).flatten().tolist() == expected


def update_cache(net, cache):
    update, starts = torch.arange(1.0, 5.0).reshape(2, 1, 2, 1), net.input([0, 2], torch.int32)
    return net.add_kv_cache_update(
        net.input(cache), net.input(update), starts, trt.KVCacheMode.LINEAR
    )


def test_the_cache_is_written_in_place_and_overflow_is_dropped(net):
    cache = torch.zeros(2, 1, 3, 1)
    layer = update_cache(net, cache)
    updated, copy = net.run(layer, net.add_identity(layer.get_output(0)))
    assert updated is cache
    assert copy.data_ptr() != cache.data_ptr()
    assert cache.flatten().tolist() == copy.flatten().tolist() == [1, 2, 0, 0, 0, 3]


def test_a_failed_call_leaves_the_cache_alone(net):
    cache = torch.zeros(2, 1, 3, 1)
    failing = net.add_squeeze(net.input([1, 2], dynamic=[0]), net.constant([0]))
    with pytest.raises(TensorRTError):
        net.run(update_cache(net, cache), failing)
    assert not cache.any()
