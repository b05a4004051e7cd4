"""Normalizations match eager, in each of aten's spellings."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, compile_model
from sweep import sweep, variants

from trtcompile.artifact.choices import Choices

aten = torch.ops.aten

X = ((1, 2, 3), 6, (2, 5, 7), 6)


@variants(torch.float16, torch.bfloat16)
def test_norms(dtype, dynamic):
    def function(x, weight, bias):
        mean, variance = bias * 2, weight * weight + 0.5
        return (
            F.layer_norm(x, (6,), weight, bias),
            F.layer_norm(x, x.shape[1:]),
            F.layer_norm(weight, (6,), bias=bias),
            F.rms_norm(x, (6,), weight, 1e-3),
            F.rms_norm(x / 100, x.shape[2:]),
            F.group_norm(x, 3, weight, bias),
            F.group_norm(x, 1),
            F.instance_norm(x, weight=weight, bias=bias),
            F.instance_norm(x, mean, variance, use_input_stats=False),
            F.batch_norm(x, mean, variance, weight, bias),
            F.batch_norm(x, None, None, weight, training=True),
        )

    sweep(function, X, (6,), (6,), dtype=dtype, dynamic=dynamic)


@variants()
def test_native_spellings(dtype, dynamic):
    def function(x, weight, bias):
        statistics = (weight, bias, bias * 2, weight * weight + 0.5)
        return (
            aten.native_layer_norm(x, [6], weight, bias, 1e-5)[0],
            *aten.native_layer_norm(x, [6], None, None, 1e-5),
            aten.native_group_norm(x, weight, bias, x.size(0), 6, x.size(2) * 6, 2, 1e-5)[0],
            aten.native_batch_norm(x, *statistics, False, 0.1, 1e-5)[0],
            aten._native_batch_norm_legit_no_training(x, *statistics, 0.1, 1e-5)[0],
        )

    sweep(function, X, (6,), (6,), dtype=dtype, dynamic=dynamic)


def test_statistics_of_large_half_values_do_not_overflow():
    def function(x):
        return F.layer_norm(x, (64,)), F.rms_norm(x, (64,)), F.group_norm(x, 2), F.instance_norm(x)

    check(function, ((torch.randn(2, 4, 64) * 2000).half(),))


@pytest.mark.parametrize("before", [[], [torch.nn.Conv2d(64, 64, 1)]], ids=["alone", "convolved"])
def test_a_large_group_norm_takes_the_layer_only_after_a_convolution(before):
    model = torch.nn.Sequential(*before, torch.nn.GroupNorm(32, 64)).half()
    call = (torch.randn(1, 64, 128, 160).half(),)
    means = compile_model(model, call, choices=Choices({("group_norm", ""): "means"}))
    assert (check(model, call).engines[0].plan != means.engines[0].plan) == bool(before)
