"""Scripts for Torch-TensorRT run with only the import changed."""

import pytest
import torch
from harness import DEVICE, assert_close, ranged, stand_in
from torch import nn

import trtcompile as torch_tensorrt
from trtcompile import TrtCompileError
from trtcompile.options import Options

INPUTS = [ranged(((1, 2, 8), 4), ((1, 16, 32), 4))]


@pytest.fixture(scope="module")
def model():
    return nn.Linear(4, 4).to(DEVICE).eval()


def test_a_script_with_profiles(model, tmp_path):
    x = torch.randn(3, 4, device=DEVICE)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    fast = torch_tensorrt.dynamo.compile(
        program, arg_inputs=INPUTS, device=DEVICE, use_fp32_acc=True, immutable_weights=True
    )
    (engine,) = fast.engines
    for pin, used in [(1, 1), (None, 0)]:
        with torch_tensorrt.runtime.optimization_profile(fast, pin) as pinned:
            assert_close(pinned(x), model(x))
            assert engine._active_profile_index == used
    engine._auto_select_profiles = False
    with pytest.raises(RuntimeError, match="outside the pinned"):
        fast(torch.randn(20, 4, device=DEVICE))
    engine._active_profile_index = 1
    assert (engine.active_profile_index, engine._auto_select_profiles) == (1, False)

    torch_tensorrt.save(fast, tmp_path / "trt.ep", arg_inputs=[x], retrace=False)
    loaded = torch_tensorrt.load(tmp_path / "trt.ep").module()
    stand_in(loaded.engines[0], engine.artifact.evaluate)
    with torch_tensorrt.runtime.enable_cudagraphs(loaded) as graphed:
        assert_close(graphed(x), model(x))
    with pytest.raises(TrtCompileError, match="no output_format='torchscript'"):
        torch_tensorrt.save(fast, tmp_path / "trt.ts", output_format="torchscript")


def test_ir_torch_compile(model, watch):
    x = torch.randn(3, 4, device=DEVICE)
    watch.check(torch_tensorrt.compile(model, ir="torch_compile", inputs=[x]), model, x)
    with pytest.raises(TrtCompileError, match="not 'ts'"):
        torch_tensorrt.compile(model, ir="ts", inputs=[x])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"cache_built_engines": False, "reuse_cached_engines": False}, {"cache": False}),
        ({"engine_cache_dir": "x", "reuse_cached_engines": True}, {"cache_dir": "x"}),
        ({"enable_autocast": True}, {"precision": torch.float16}),
        ({"autocast_low_precision_type": torch.bfloat16, "torch_executed_modules": ()}, {}),
        ({"truncate_long_and_double": True, "debug": True}, {"truncate_double": True}),
    ],
)
def test_options_are_translated(theirs, ours):
    assert Options.parse(theirs) == Options(**ours)


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"hardware_compatible": True}, "compute_capabilities"),
        ({"disable_tf32": True}, "allow_tf32"),
        ({"device": "cuda:7"}, "move the model"),
        ({"engine_cache_dir": "x", "cache_dir": "y"}, "Give only cache_dir"),
    ],
)
def test_an_option_that_cannot_be_honoured_names_its_replacement(model, given, advice):
    with pytest.raises(TrtCompileError, match=advice):
        torch_tensorrt.compile(model, INPUTS, **given)
