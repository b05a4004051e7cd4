"""A saved model carries checks, which `warmup()` and `trtcompile check` run on a new GPU."""

import json

import pytest
import torch
from contract import gpu_runtimes
from harness import assert_close, ranged
from torch import nn

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.artifact.checks import Fill
from trtcompile.artifact.format import checks
from trtcompile.converters.registry import CONVERTERS
from trtcompile.runtime import checking
from trtcompile.tools import cli


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(50, 64), nn.Linear(64, 64)

    def forward(self, ids):
        hidden = self.linear(self.table(ids)).sin()
        return hidden, hidden.argmax(-1)


@pytest.fixture
def compiled_on_the_cpu(monkeypatch, tmp_path):
    def compiled(*, wrong=False, **options):
        if wrong:  # from two rows on, which is the second profile

            def convert(x):
                return x.unary("SIN") + (x.net.tensor(x.shape[0], x.dtype) > 1) * 0.2

            monkeypatch.setitem(CONVERTERS, torch.ops.aten.sin.default, convert)
        model, ids = Model().half(), ranged((1, 4), ((2, 8, 16), 4), dtype=torch.int64)
        fast = trtcompile.compile(model, [ids], **options)
        trtcompile.save(fast, path := tmp_path / "model.trtc")
        return model, fast, path

    return compiled


@pytest.mark.parametrize("wrong", [False, True])
def test_the_checks_in_a_file_tell_a_wrong_engine(compiled_on_the_cpu, wrong):
    _, fast, path = compiled_on_the_cpu(wrong=wrong)
    (engine,), (loaded,) = fast.engines, trtcompile.load(path, device="cpu").artifact.engines
    assert loaded.checks == engine.artifact.checks and not loaded.checked_on
    assert len(json.dumps([checks.encode(check) for check in loaded.checks])) < 8000
    verdicts = {
        (call.profile, bool(check.violation(engine.run(inputs, call.profile))))
        for check in loaded.checks
        for call in [check.call]
        for inputs in [call.inputs(loaded.spec.table.inputs, torch.device("cpu"))]
    }
    assert verdicts == {(0, False), (1, wrong)}


def test_made_up_inputs_are_those_of_the_file_format():
    def make(*fill, shape=(4,)):
        return Fill(*fill).make(torch.float32, shape, 2, torch.device("cpu")).tolist()

    def hashed(index, seed):
        bits = (index + (seed + 1) * 0x9E3779B9) % 2**32
        for _ in range(2):
            bits = (bits ^ bits >> 16) * 0x45D9F3B % 2**32
        return bits ^ bits >> 16

    assert make("uniform", 0, 1) == [(hashed(i, 2) >> 8) / 2**24 for i in range(4)]
    assert make("integers", -3, 9) == [hashed(i, 2) % 13 - 3 for i in range(4)]
    assert make("counting", shape=(2, 3)) == [[0, 1, 2]] * 2
    assert make("padded", shape=(2, 4)) == [[1, 1, 1, 1], [1, 1, 1, 0]]


@gpu_runtimes
@torch.no_grad()
def test_warmup_checks_once(compiled_on_the_cpu, runtime, monkeypatch, capsys, tmp_path):
    model, _, path = compiled_on_the_cpu()
    assert cli.main(["check", str(path), "--runtime", runtime]) == 0
    assert capsys.readouterr().out.count("passed") == 2
    loaded = trtcompile.load(path, runtime=runtime, cache_dir=tmp_path)
    loaded.warmup()
    assert torch.cuda.get_device_name() in str(loaded.report)
    ids = torch.randint(50, (5, 4), device="cuda")
    assert_close(loaded(ids)[0], model.cuda()(ids)[0])
    trtcompile.save(loaded, warm := tmp_path / "warm.trtc")
    monkeypatch.delattr(checking, "isolated")
    trtcompile.load(path, runtime=runtime, cache_dir=tmp_path).warmup()
    trtcompile.load(warm, runtime=runtime, cache=False).warmup()


@gpu_runtimes
@torch.no_grad()
def test_a_profile_that_fails_is_not_served(compiled_on_the_cpu, runtime, capsys):
    model, _, path = compiled_on_the_cpu(wrong=True)
    loaded, ids = trtcompile.load(path, runtime=runtime), torch.randint(50, (5, 4), device="cuda")
    for action in (loaded.warmup, lambda: loaded(ids), lambda: loaded.engines[0](ids)):
        with pytest.raises(TrtCompileError, match="does not serve profile 1: on inputs of"):
            action()
    assert_close(loaded(ids[:1])[0], model.cuda()(ids[:1])[0])
    assert cli.main(["check", str(path), "--runtime", runtime]) == 1
    assert "profile 0: passed" in (out := capsys.readouterr().out) and "profile 1: FAILED" in out


def test_the_command_says_why_it_cannot_check(compiled_on_the_cpu, capsys):
    _, _, path = compiled_on_the_cpu(verify=False)
    assert cli.main(["check", str(path)]) == 1
    cause = "compiled with verify=False" if torch.cuda.is_available() else "only on a GPU"
    assert cause in capsys.readouterr().err
