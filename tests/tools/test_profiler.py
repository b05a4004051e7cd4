"""Layer times reach the user's modules; engines show up in other profilers."""

import json
import re

import pytest
import torch
from harness import DEVICE, compile_model, ranged
from torch import nn

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.target.library import library, trt
from trtcompile.tools.attribution import Measurement, attribute

X = torch.randn(4, 64, device=DEVICE)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(64, 256), nn.LayerNorm(256), nn.Linear(256, 64)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.down(self.norm(self.up(x)).relu())


def measured(layers, *runs):
    return attribute([Measurement("engine_0", json.dumps({"Layers": layers}), runs)])


def test_time_is_shared_among_the_ops_of_a_kernel(tmp_path):
    fused = "aten.add.Tensor |  | m.py:1\x1faten.mul.Tensor | b | m.py:2\x1eaten.neg.default | b | "
    layers = [
        {"Name": "__myl_FcAdd", "Metadata": "aten.linear.default | a.0.fc | m.py:3"},
        {"Name": "__myl_AddMulNeg [profile 1]", "Metadata": fused},
        {"Name": "__myl_FcAdd", "Metadata": "aten.linear.default | a.1.fc | m.py:3"},
        "c.d.linear_3/matrix_multiply_52_myl0_4",
    ]
    names = ["__myl_FcAdd", "__myl_AddMulNeg", "__myl_FcAdd", layers[3], "a copy"]
    runs = [
        list(zip(names, (0.001 * n, 0.006, 0.003, 0.008, 0.001), strict=True)) for n in (1, 2, 90)
    ]
    result = measured(layers, *runs)
    assert result.modules == pytest.approx({"c.d": 8, "b": 4, "a.1.fc": 3, "a.0.fc": 2, "": 2})
    assert (result.microseconds, result.attributed) == pytest.approx((20, 0.95))
    assert re.search(r"a\.\*\.fc +5\.0 +25\.0%", str(result)) and "(unknown)" in str(result)
    result.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X" and event["tid"] == 0]
    assert [span["name"] for span in spans] == names
    assert [span["ts"] for span in spans] == pytest.approx([0, 2, 8, 11, 19])
    with pytest.raises(TrtCompileError, match="Cannot write"):
        result.save_trace(tmp_path)


def test_an_opaque_group_is_not_attributed():
    name = "{ForeignNode[a.linear/constant_1...b.relu/activation_9]}"
    assert measured([name], [(name, 1.0)]).attributed == 0


@pytest.mark.skipif(not library().is_rtx, reason="only its plans hold their kernels as text")
def test_reads_the_metadata_of_real_kernels():
    plan = compile_model(Model(), [X], profiling_verbosity="detailed").engines[0].plan
    metadata = [text.decode() for text in re.findall(rb'layers="([^"]+)"', plan)]
    layers = [{"Name": "kernel", "Metadata": text} for text in metadata]
    result = measured(layers, [("kernel", 1.0)] * len(layers))
    assert result.modules.keys() == {"", "up", "norm", "down"} and result.attributed > 0.999
    sources = {origin.source for layer in result.layers for origin in layer.origins}
    assert all(re.fullmatch(re.escape(__file__) + r":\d+", source) for source in sources)


@pytest.mark.parametrize("verbosity", ["none", "layer_names_only"])
def test_only_a_detailed_plan_holds_paths(verbosity):
    assert b".py:" not in compile_model(Model(), [X], profiling_verbosity=verbosity).engines[0].plan


def test_says_why_it_cannot_profile():
    fast = compile_model(torch.relu, [X])
    for arguments, message in [
        ({"module": Model()}, "not a Model"),
        ({"module": fast}, 'profiling_verbosity="detailed"'),
        ({"module": fast, "profile": "decode"}, "no profile 'decode'"),
        ({"module": fast, "inputs": [X[:1]]}, "axis 0"),
        ({"module": fast, "runs": 0}, "runs must be"),
    ]:
        with pytest.raises(TrtCompileError, match=message):
            trtcompile.profile(**arguments)
    with pytest.raises(TrtCompileError, match="only on a GPU"):
        trtcompile.profile(trtcompile.compile(nn.ReLU(), [X.cpu()], profiling_verbosity="detailed"))


@pytest.mark.gpu
def test_profiles_each_profile_and_changes_no_buffer():
    inputs = [ranged((4, 64), ((5, 256, 512), 64))]
    fast = compile_model(Model(), inputs, profiling_verbosity="detailed")
    for result in (trtcompile.profile(fast, [X]), trtcompile.profile(fast, profile=1, runs=3)):
        assert result.microseconds > 0, result.layers
        assert {"up", "norm", "down"} <= result.modules.keys(), result.layers
    assert fast.calls.item() == 0


def test_nvtx_verbosity_is_each_engines_own():
    loud, quiet = (compile_model(torch.relu, [X], profiling_verbosity="detailed") for _ in range(2))
    quiet.engines[0].nvtx_verbosity = "none"
    for fast, name in ((loud, "detailed"), (quiet, "none")):
        fast(X)
        assert fast.engines[0].nvtx_verbosity == name
        code = int(getattr(trt.ProfilingVerbosity, name.upper()))
        assert fast.engines[0].executor().nvtx_verbosity == code
    (engine,) = compile_model(torch.relu, [X]).engines
    for wrong in ("detailed", "loud", 2):
        with pytest.raises(TrtCompileError, match="must be 'none' or 'layer_names_only'"):
            engine.nvtx_verbosity = wrong
    assert engine.nvtx_verbosity == "layer_names_only"


@pytest.mark.gpu
def test_contexts_get_the_nvtx_verbosity_of_their_engine():
    options = {"profiling_verbosity": "detailed", "runtime": "python", "cuda_graphs": False}
    engines = [compile_model(torch.relu, [X], **options).engines[0] for _ in range(2)]
    for names in (("none", "detailed"), ("detailed", "layer_names_only")):
        for engine, name in zip(engines, names, strict=True):
            engine.nvtx_verbosity = name
            assert engine(X).equal(X.relu())
        contexts = [engine.executor().plan._contexts[0] for engine in engines]
        assert tuple(context.handle.nvtx_verbosity.name.lower() for context in contexts) == names


def test_calls_show_in_the_torch_profiler():
    fast = compile_model(torch.relu, [X])
    mixed = compile_model(lambda x: x.abs().lgamma(), [X], fallbacks=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        for _ in range(3):
            mixed(X)
    assert [event.name for event in trace.events()].count("trtcompile::model") == 3
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        for _ in range(3):
            fast(X)
    assert [event.name for event in trace.events()].count("trtcompile::engine_0") == 3
