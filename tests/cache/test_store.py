"""The caches return what a fresh build would, or nothing."""

import errno
import gc
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import DEVICE, Function, assert_matches, check, compile_model, ranged
from torch import nn

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.cache.store import Cache, key
from trtcompile.compiler import builder, engines
from trtcompile.frontend.dynamo import backend
from trtcompile.options import Options
from trtcompile.target.library import library, trt
from trtcompile.target.selection import STANDARD, Library


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Starts with an empty cache, and collects each plan that TensorRT builds."""
    plans, real = [], engines.build_isolated
    monkeypatch.setenv("TRTCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TRTCOMPILE_CACHE", raising=False)
    monkeypatch.setattr(
        engines, "build_isolated", lambda *args: plans.append(real(*args)) or plans[-1]
    )
    return plans


@torch.library.custom_op("cache_test::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1


shift.register_fake(torch.empty_like)


class Model(nn.Module):
    def __init__(self, alpha=2, swap=False, axis=0, nudge=0.0):
        super().__init__()
        self.alpha, self.swap, self.axis = alpha, swap, axis
        self.register_buffer("weight", torch.linspace(-1, 1, 64 * 64).reshape(64, 64))
        self.weight[31, 17] += nudge

    def forward(self, x, y):
        a, b = (y, x) if self.swap else (x, y)
        return torch.sub(a @ self.weight, b, alpha=self.alpha).softmax(self.axis)


def compile_with(model=None, rows=(2, 4, 8), **options):
    return compile_model(model or Model(), [ranged((1, 64), (rows, 64))] * 2, **options)


def entries(kind):
    return [path for path, _ in Cache.of(Options()).entries() if path.name.startswith(kind)]


def test_a_hit_behaves_as_a_fresh_build(builds):
    fresh = compile_with()
    again = compile_with(cuda_graphs=False)
    assert builds == [fresh.engines[0].plan] == [again.engines[0].plan]
    assert again.report == fresh.report
    assert_matches(again, Model(), *[list(torch.randn(2, rows, 64) / 8) for rows in (1, 5)])


def test_any_change_misses(builds, monkeypatch):
    def patched(*change):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            compile_with()

    def with_tf32():
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        try:
            compile_with()
        finally:
            matmul.fp32_precision = before

    changes = {
        "nothing yet": compile_with,
        "one weight": lambda: compile_with(Model(nudge=1e-6)),
        "a scalar": lambda: compile_with(Model(alpha=3)),
        "an attribute": lambda: compile_with(Model(axis=1)),
        "an edge": lambda: compile_with(Model(swap=True)),
        "an optimum": lambda: compile_with(rows=(2, 5, 8)),
        "a maximum": lambda: compile_with(rows=(2, 4, 9)),
        "the level": lambda: compile_with(optimization_level=1),
        "the workspace": lambda: compile_with(workspace_size=2**28),
        "the verbosity": lambda: compile_with(profiling_verbosity="detailed"),
        "TF32": with_tf32,
        "our version": lambda: patched(engines, "__version__", "9"),
        "TensorRT's": lambda: patched("trtcompile.cache.store.library", lambda: "9"),
        "the GPU": lambda: patched(engines, "gpu_name", lambda: "another"),
    }
    if library().is_rtx:
        changes["the target"] = lambda: compile_with(compute_capabilities=["8.6"])
    for count, (what, change) in enumerate(changes.items(), 1):
        change()
        assert len(builds) == count, what
    if library().is_rtx:
        assert builds[-1] != builds[0]
    compile_with()
    assert len(builds) == len(changes)


def test_converters_count(builds):
    def compiled(convert):
        trtcompile.converter(torch.ops.cache_test.shift.default)(convert)
        before = len(builds)
        trtcompile.compile(Function(shift), [torch.ones(3, device=DEVICE)], min_block_size=1)
        return len(builds) - before

    def from_numpy(x):
        return x + x.net.layer("constant", (3,), np.ones(3, np.float32))

    def behind_the_recipe(x):
        layer = x.net.definition.add_unary(x.trt, trt.UnaryOperation.NEG)
        return 1 - x.net.wrap(layer.get_output(0), x.shape)

    assert [compiled(lambda x: x + 1), compiled(lambda x: x + 1)] == [1, 0]
    assert compiled(lambda x: x - -1) == 1
    assert [compiled(f) for f in (from_numpy, behind_the_recipe) for _ in range(2)] == [1, 0, 1, 1]


def test_a_convolution_whose_weight_is_an_input_is_cached(builds):
    for _ in range(2):
        check(torch.conv2d, (torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)))
    assert len(builds) == 1


def test_an_entry_that_cannot_be_read_just_now_is_kept(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    store, name = Cache(tmp_path, 1000), key("engine")
    store.put(name, b"plan")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse)
        assert store.get(name) is None
    assert store.get(name) == b"plan"


def test_torch_compile_uses_the_cache(builds):
    x = torch.randn(3, device=DEVICE)
    for _ in range(2):
        torch.compiler.reset()
        options = {"min_block_size": 1}
        lazy = torch.compile(lambda x: x.relu() + 1, backend=backend, options=options)
        torch.testing.assert_close(lazy(x), x.relu() + 1)
        assert len(builds) == 1


def test_fused_attention_is_cached(builds):
    inputs = list(torch.randn(3, 1, 2, 4, 16).half())
    for causal, count in [(False, 1), (False, 1), (True, 2)]:
        attend = nn.functional.scaled_dot_product_attention
        compile_model(lambda *qkv, causal=causal: attend(*qkv, is_causal=causal), inputs)  # noqa: B023
        assert len(builds) == count


def test_a_damaged_entry_is_rebuilt(builds):
    call = (torch.randn(3),)
    check(torch.relu, call)
    (entry,) = entries("engine")
    check(torch.tanh, call)
    (other,) = set(entries("engine")) - {entry}
    good = entry.read_bytes()
    for count, bad in enumerate([good[:-1], good[:-9] + b"x" * 9, other.read_bytes()], 3):
        entry.write_bytes(bad)
        check(torch.relu, call)
        check(torch.relu, call)
        assert len(builds) == count


@pytest.mark.filterwarnings("ignore:.*Timing cache operations")
def test_timings_are_kept_and_bad_ones_replaced(builds, monkeypatch, no_worker):
    """Only standard TensorRT times kernels, but RTX has the same calls, and stores nothing."""
    monkeypatch.setattr(builder, "library", lambda: Library(STANDARD, "11.0"))
    check(torch.relu, (torch.randn(3),))
    (entry,), store = entries("timing"), Cache.of(Options())
    check(torch.tanh, (torch.randn(3),))
    store.put(entry.name, b"from another driver")
    check(torch.sin, (torch.randn(3),))
    assert store.get(entry.name) not in (None, b"from another driver")


def test_switches_and_folders(builds, monkeypatch, tmp_path, caplog):
    x = [torch.ones(3)]
    compile_model(torch.relu, x, cache=False)
    with monkeypatch.context() as patch:
        patch.setenv("TRTCOMPILE_CACHE", "0")
        compile_model(torch.relu, x)
    assert not list(tmp_path.iterdir())
    compile_model(torch.relu, x, cache_dir=tmp_path / "mine")
    assert [path.parent.name for path in tmp_path.glob("*/engine-*")] == ["mine"]
    (tmp_path / "file").touch()
    compile_model(torch.relu, x, cache_dir=tmp_path / "file")
    assert "Cannot write to the cache" in caplog.text
    monkeypatch.delenv("TRTCOMPILE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TRTCOMPILE_CACHE_MAX_BYTES", "1000")
    assert Cache.of(Options()) == Cache(tmp_path / "trtcompile", 1000)


def test_the_entry_used_longest_ago_makes_room(tmp_path):
    store, names = Cache(tmp_path, 3500), [key("engine", i) for i in range(5)]
    for name in (abandoned := f".{names[0]}.00ff.tmp", "notes.txt"):
        (tmp_path / name).write_bytes(b"x" * 9000)
        os.utime(tmp_path / name, (0, 0))
    for age, name in enumerate(names[:3]):
        store.put(name, b"x" * 900)
        os.utime(tmp_path / name, (age, age))
    assert store.get(names[0]) == b"x" * 900
    store.put(names[3], b"y" * 900)
    store.put(names[4], b"z" * 4000)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", names[0], *names[2:4]}
    assert not (tmp_path / abandoned).exists()


@pytest.mark.parametrize("targets", [["9.9"], [8.6], ["current", "8.6"]])
def test_bad_targets_raise_and_do_not_fall_back(targets):
    with pytest.raises(TrtCompileError, match=r"compute.capabilit"):
        compile_model(torch.relu, [torch.ones(3)], compute_capabilities=targets)


def compete():
    """The limit makes the processes evict one another's entries as well."""
    os.environ["TRTCOMPILE_CACHE_MAX_BYTES"] = "600000"
    for function in (torch.relu, torch.tanh, torch.sin, torch.cos) * 2:
        check(function, (torch.randn(3),))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_four_processes_share_one_cache(builds):
    if DEVICE.type == "cuda":  # which does not survive a fork
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        children = [subprocess.Popen([sys.executable, __file__], env=environment) for _ in range(4)]
        assert [child.wait(300) for child in children] == [0] * 4
    else:
        children = [multiprocessing.get_context("fork").Process(target=compete) for _ in range(4)]
        for child in children:
            child.start()
        assert [child.join(300) or child.exitcode for child in children] == [0] * 4
    store = Cache.of(Options())
    files = list(Path(store.folder).iterdir())
    assert files and all(store.get(file.name) for file in files)
    assert sum(file.stat().st_size for file in files) <= 600_000


@pytest.mark.gpu
@pytest.mark.skipif(not library().is_rtx, reason="only TensorRT-RTX compiles kernels at run time")
@pytest.mark.parametrize("runtime", ["python", "cpp"])
def test_kernels_are_cached_and_travel_in_the_file(builds, tmp_path, runtime):
    def kernels(module):
        return len(module.engines[0].executor().kernels())

    fast = compile_with(runtime=runtime, verify=False)
    trtcompile.save(fast, bare := tmp_path / "bare.trtc")
    empty = kernels(fast)
    fast.warmup()
    warm = kernels(fast)
    assert warm > empty and len(entries("kernels")) == 1
    trtcompile.save(fast, full := tmp_path / "full.trtc")
    assert kernels(trtcompile.load(bare, runtime=runtime, cache=False)) == empty
    assert kernels(trtcompile.load(bare, runtime=runtime)) > empty
    loaded = trtcompile.load(full, runtime=runtime, cache=False)
    assert kernels(loaded) > empty
    call = list(torch.randn(2, 4, 64) / 8)
    assert_matches(loaded, Model(), call)
    # With no warm-up, they are written when the model is freed, and not by a call.
    loaded = trtcompile.load(bare, runtime=runtime, cache_dir=tmp_path / "later")
    assert_matches(loaded, Model(), call)
    assert not (tmp_path / "later").exists()
    del loaded
    gc.collect()
    assert len(list((tmp_path / "later").glob("kernels-*"))) == 1


if __name__ == "__main__":
    compete()
