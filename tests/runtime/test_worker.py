"""The worker is reused, survives what it can, and is replaced when it does not."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from harness import check

from trtcompile import TrtCompileError
from trtcompile.runtime import isolation, worker


def worker_id():
    with worker.borrowed() as process:
        return process.call(os.getpid)


def test_one_worker_serves_every_build():
    before = worker_id()
    for function in (torch.relu, torch.tanh):
        check(function, (torch.randn(3),), cache=False)
    assert worker_id() == before != os.getpid()


def test_tensors_of_every_kind_cross():
    values = [torch.randn(3, 4).T, torch.tensor(True), torch.zeros(0, 2), torch.ones(2).bfloat16()]
    with worker.borrowed() as process:
        torch.testing.assert_close(process.call(list, values), values, rtol=0, atol=0)


def test_an_error_is_raised_here_and_a_crash_is_named():
    before = worker_id()
    with worker.borrowed() as process:
        with pytest.raises(TrtCompileError, match="ValueError: invalid literal"):
            process.call(int, "x")
        assert process.call(os.getpid) == before
        with pytest.raises(worker.Crash, match="Aborted"):
            process.call(os.abort)
    assert worker_id() != before


def test_one_that_died_while_idle_is_blamed_on_nothing():
    os.kill(worker_id(), signal.SIGKILL)
    assert not check(torch.relu, (torch.randn(3),), cache=False).report.repairs


def test_ctrl_c_stops_it_at_once():
    def interrupt(*_):
        raise KeyboardInterrupt

    before, handler = worker_id(), signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), worker.borrowed() as process:
            process.submit(os.kill, os.getpid(), signal.SIGUSR1)
            process.call(time.sleep, 1000)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(ProcessLookupError):
        os.kill(before, 0)


def use_a_worker_of_its_own(parents):
    sys.exit(worker_id() == parents)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_daemon_starts_its_own():
    before, context = worker_id(), multiprocessing.get_context("fork")
    child = context.Process(target=use_a_worker_of_its_own, args=(before,), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0 and worker_id() == before


def test_a_script_needs_no_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os\nfrom trtcompile.runtime import worker\nprint('ran', flush=True)\n"
        "with worker.borrowed() as process:\n    print(process.call(os.getpid))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    ran, pid = done.stdout.split()
    assert (ran, done.stderr) == ("ran", "")
    with pytest.raises(ProcessLookupError):  # it ends with its parent
        os.kill(int(pid), 0)


def test_without_a_worker_the_build_runs_here_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(worker, "_idle", [])
    monkeypatch.setattr(sys, "executable", "/bin/false")
    isolation.warn_unprotected.cache_clear()
    check(torch.relu, (torch.randn(3),), cache=False)
    assert "would end this process" in caplog.text


def test_a_busy_worker_ends_with_a_parent_that_is_killed():
    with worker.borrowed() as process:
        process.submit(time.sleep, 600)
        process._channel.connection.shutdown(socket.SHUT_RDWR)  # as the parent's death does
        assert process._process.wait(60) == 0
        process.stop()
