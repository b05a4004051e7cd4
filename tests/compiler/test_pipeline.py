"""What a user sees of a build: its report, its errors, its progress and its dump."""

import cProfile
import inspect
import json
import logging
import os
import signal
import sys

import pytest
import torch
from harness import DEVICE, assert_matches, check, compile_model, ranged
from torch import nn

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.compiler import progress
from trtcompile.converters.registry import CONVERTERS
from trtcompile.options import Options

X = torch.rand(4, 8, device=DEVICE)


class Split(nn.Module):
    def forward(self, x):
        return x.sin().lgamma().cos()


def test_the_report_as_text_and_json():
    fast = compile_model(Split(), [ranged((1, 8), ((2, 4, 9), 8))], engines=2, fallbacks=1)
    assert "(2..9, 8) opt (4, 8)" in str(fast.report)
    document = json.loads(fast.report.to_json())
    first, (fallback,) = document["engines"][0], document["fallbacks"]
    assert first["plan_bytes"] == len(fast.engines[0].plan)
    assert first["inputs"][0]["profiles"][1] == {
        "min_shape": [2, 8],
        "opt_shape": [4, 8],
        "max_shape": [9, 8],
    }
    assert fallback["op"] == "aten.lgamma.default" and fallback["source"].startswith(__file__)


def test_a_dry_run_shows_its_report(caplog):
    compile_model(Split(), [X], engines=0, fallbacks=1, dryrun=True)
    assert any(r.levelno >= logging.WARNING and "lgamma" in r.getMessage() for r in caplog.records)


def test_a_build_error_points_at_the_line(monkeypatch):
    class Model(nn.Module):
        def forward(self, x):
            y = x.cos()
            return y.sin()

    def fits_only_the_optimum(x):
        return x.net.layer("slice", x, (0, 0), (4, 8), (1, 1), shape=x.shape)

    monkeypatch.setitem(CONVERTERS, torch.ops.aten.sin.default, fits_only_the_optimum)
    line = inspect.getsourcelines(Model.forward)[1] + 2
    with pytest.raises(TrtCompileError, match=rf"At aten.sin.default \(.*:{line}\): TensorRT"):
        compile_model(Model(), [ranged(((2, 2, 3), 8))], require_full_compilation=True)


def test_debug_dir(tmp_path):
    for _ in range(2):  # the second would be found in the cache
        compile_model(Split(), [X], engines=2, fallbacks=1, debug_dir=tmp_path)
    files = {path.name: path.read_text() for path in (tmp_path / "graph_1").iterdir()}
    assert "aten.lgamma" in files["1_pytorch.graph.txt"]
    assert "aten.cos" in files["2_engine_1.graph.txt"] and __file__ in files["2_engine_1.graph.txt"]
    assert "[VERBOSE]" in files["0_engine_0.build.log"]
    assert len(json.loads(files["report.json"])["engines"]) == 2
    with pytest.raises(TrtCompileError, match="Cannot write to debug_dir"):
        compile_model(Split(), [X], debug_dir=tmp_path / "graph_1" / "report.json")


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    compile_model(torch.relu, [X], cache=False)
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    compile_model(torch.relu, [X], cache=False)
    assert "Building engine" in capsys.readouterr().err


def test_ctrl_c_stops_a_build_in_this_process(monkeypatch, tmp_path, no_worker):
    answers, monitor = [], progress.monitor

    def interrupted(report, goes_on):
        def asked():
            if not answers:
                os.kill(os.getpid(), signal.SIGINT)
            answers.append(goes_on())
            return answers[-1]

        return monitor(report, asked)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(progress, "monitor", interrupted)
            compile_model(torch.tanh, [X], cache_dir=tmp_path)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert not answers[-1] and len(answers) < 10
    assert not list(tmp_path.iterdir())
    assert_matches(compile_model(torch.tanh, [X], cache_dir=tmp_path), torch.tanh, (X,))


def test_options_that_change_no_plan_share_a_cache_entry(tmp_path):
    compile_model(torch.relu, [X], cache_dir=tmp_path)
    same = {"verify": True, "require_full_compilation": True, "precision": torch.float32}
    compile_model(torch.relu, [X], cache_dir=tmp_path, **same)
    assert len(list(tmp_path.glob("engine-*"))) == 1


def test_the_names_of_torch_tensorrt():
    half, single = torch.float16, torch.float32
    assert Options.parse({"enabled_precisions": {single, half}}).precision is half
    assert Options.parse({"enabled_precisions": [single]}).precision is single
    assert Options.parse({"use_python_runtime": True}).runtime == "python"
    assert Options.parse({"use_python_runtime": False}).runtime == "auto"
    assert trtcompile.compile(nn.ReLU(), arg_inputs=[X], workspace_size=0).engines
    for options, message in [
        ({"arg_inputs": [X]}, "Give only one"),
        ({"enabled_precisions": {half}, "precision": single}, "contradicts precision"),
        ({"enabled_precisions": {half, torch.bfloat16}}, "one of"),
        ({"enabled_precisions": {torch.int8}}, "weight_dtype"),
        ({"enabled_precisions": set()}, "may hold"),
        ({"use_python_runtime": True, "runtime": "cpp"}, "contradicts runtime"),
        ({"use_python_runtime": False, "runtime": "python"}, "contradicts runtime"),
        ({"use_python_runtime": 1}, "must be bool"),
        ({"weight_dtype": torch.float8_e5m2}, "must be torch.int8 or torch.int4"),
        ({"verify": True, "dryrun": True}, "Drop one"),
    ]:
        with pytest.raises(TrtCompileError, match=message):
            trtcompile.compile(nn.ReLU(), [X], **options)


def test_each_further_layer_costs_the_same_number_of_calls():
    x = torch.ones(4, 16, device=DEVICE).half()

    def calls(layers):
        model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(layers)))
        program = torch.export.export(model.to(DEVICE).half(), (x,))
        with cProfile.Profile() as profile:
            compile_model(program, engines=0, dryrun=True)
        return sum(entry.callcount for entry in profile.getstats())

    _, few, more, most = map(calls, (2, 2, 22, 42))
    assert most - more < 1.02 * (more - few)


def test_an_engine_takes_its_inputs_in_the_order_of_the_call():
    class Backwards(nn.Module):
        def forward(self, a, b, c, rows, columns):
            return ((c.sin() - b) / a).repeat(1, columns).cos().repeat(rows, 1)

    tensors, count = (X + 1, X * 2, X * 3), torch.export.Dim.DYNAMIC(min=2, max=6)
    shapes = (None, None, None, count, count)
    program = torch.export.export(Backwards(), (*tensors, 3, 4), dynamic_shapes=shapes)
    (engine,) = compile_model(program).engines
    assert [x.name for x in engine.spec.table.inputs] == ["a", "b", "c", "size:0", "size:1"]
    assert_matches(engine, Backwards(), (*tensors, 2, 5))


@pytest.mark.parametrize("by_mask", [False, True])
def test_only_indexing_by_a_mask_rules_out_a_cuda_graph(by_mask):
    def model(x, rows):
        return (x > 0)[rows > 0 if by_mask else rows].sum(0) + 1

    call = torch.randn(3, 4), torch.tensor([2, 0, 1])
    fast = check(model, call, torch_executed_ops=["aten.index"], engines=None, fallbacks=None)
    assert fast.artifact.program.capturable != by_mask
