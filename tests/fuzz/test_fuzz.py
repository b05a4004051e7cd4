"""A few random models are right, and the fuzzer notices what it is meant to."""

import functools
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from harness import RUNTIME

from fuzz import pool
from fuzz.cases import generate
from fuzz.judge import fault
from fuzz.trial import run_seed
from trtcompile.converters.registry import CONVERTERS

OPTIONS = {"small": True} | ({} if RUNTIME == "auto" else {"runtime": RUNTIME})


@pytest.mark.parametrize("seed", [0, 1, 2, 27])  # each layout, and attention with padding
def test_a_random_model_is_right(seed):
    outcome = run_seed(seed, **OPTIONS)
    assert outcome.verdict == "right" and outcome.engines and not outcome.fallbacks, outcome


def test_a_wrong_converter_is_caught(monkeypatch):
    for op in (torch.ops.aten.linear.default, torch.ops.aten.conv2d.default):

        def without_bias(x, weight, bias=None, *rest, right=CONVERTERS[op], **more):
            return right(x, weight, None, *rest, **more)

        monkeypatch.setitem(CONVERTERS, op, functools.wraps(CONVERTERS[op])(without_bias))
    outcome = run_seed(0, verify=False, **OPTIONS)
    assert outcome.verdict == "wrong" and outcome.engines, outcome


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_judge_passes_rounding_but_not_one_bad_element(dtype):
    exact = torch.randn(100_000, dtype=torch.float64)
    eager = exact.to(dtype)
    ours = exact + 5 * (eager - exact)
    assert fault(ours, eager, exact) is None
    for bad in (exact[0] + 2, torch.nan):
        ours[0] = bad
        assert fault(ours, eager, exact)


def test_a_seed_gives_one_model():
    first, other, again = (generate(seed, small=True) for seed in (1, 2, 1))
    assert str(first) == str(again) != str(other)
    assert all(map(torch.equal, first.model.parameters(), again.model.parameters()))


def test_the_pool_outlives_a_process_that_dies_or_hangs():
    died = dict(pool.results(signal.raise_signal, [signal.SIGKILL, signal.SIGCONT], jobs=1))
    assert died == {signal.SIGKILL: ("exit code -9", ""), signal.SIGCONT: None}
    ((_, hung),) = pool.results(time.sleep, [600], jobs=1, patience=0.5)
    assert hung.cause.startswith("hung")


def test_the_command_sums_up_when_time_runs_out(tmp_path):
    options = ["--models", "3", "--seconds", "0.1", "--json", tmp_path / "fuzz.json"]
    command = [sys.executable, "-m", "tests.fuzz", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.startswith("INTERRUPTED checked 0 1 2\nSUMMARY checked models=0"), (
        done.stderr
    )
    assert json.loads((tmp_path / "fuzz.json").read_text())["checked"]["counts"]["unfinished"] == 3
