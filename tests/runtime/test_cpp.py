"""The extension agrees with Python without a GPU, and the runtime works without Python."""

import importlib.util
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from native import build, installed, shell
from torch._subclasses import FakeTensorMode

import trtcompile
from trtcompile.errors import TrtCompileError
from trtcompile.profiles.input import Range
from trtcompile.profiles.table import AUTO, InputSpec, ProfileTable
from trtcompile.runtime.executors import cpp
from trtcompile.target.library import DTYPES


def test_the_extension_loads_tensorrt_without_a_driver():
    assert cpp.why_unusable() is None


def test_a_missing_extension_is_an_obstacle(monkeypatch):
    monkeypatch.setattr(cpp, "_extension", lambda: importlib.import_module("trtcompile._absent"))
    assert "was not built" in cpp.why_unusable.__wrapped__()


@st.composite
def calls(draw):
    """A table, a pin, and inputs near one of its profiles, so that many fit and many just miss."""
    profiles = draw(st.integers(1, 4))
    target = draw(st.integers(0, profiles - 1))
    bounds = st.lists(st.integers(0, 5), min_size=3, max_size=3).map(lambda x: Range(*sorted(x)))
    varying = st.lists(bounds, min_size=profiles, max_size=profiles)
    fixed = st.integers(0, 3).map(lambda size: [Range(size, size, size)] * profiles)
    dtypes = st.sampled_from([*DTYPES, None])
    slips = st.sampled_from([None] * 4 + ["size", "size", "size", "rank", "dtype", "missing"])
    count = draw(st.integers(1, 3))
    faulty = draw(st.integers(0, count - 1))  # of two faults, either may be the one reported

    specs, values = [], []
    for index in range(count):
        dtype = draw(dtypes)
        axes = [draw(varying | fixed) for _ in range(draw(st.integers(0, 3)) if dtype else 1)]
        ranges = tuple(tuple(axis[profile] for axis in axes) for profile in range(profiles))
        specs.append(InputSpec(f"x{index}", dtype, ranges))
        slip = draw(slips) if index == faulty else None
        margin = slip == "size"
        shape = [draw(st.integers(max(r.min - margin, 0), r.max + margin)) for r in ranges[target]]
        shape += [1] * (slip == "rank")
        dtype = draw(dtypes | st.just(torch.float64)) if slip == "dtype" else dtype
        if slip != "missing":
            values.append(torch.empty(shape, dtype=dtype) if dtype else sum(shape))
    pinned = draw(st.just(AUTO) | st.integers(0, profiles - 1))
    return ProfileTable((None,) * profiles, tuple(specs)), values, pinned


def outcome(select, *arguments):
    try:
        return select(*arguments)
    except TrtCompileError as error:
        return type(error)


@settings(max_examples=400)
@given(calls())
def test_both_selectors_agree(call):
    table, values, pinned = call
    expected = outcome(table.selector(torch.device("cpu")), values, pinned)
    assert outcome(cpp.native_table(table).select, values, pinned) == expected


def test_only_plain_dense_aligned_memory_is_bound():
    memory = torch.zeros(256)
    x = memory[-memory.data_ptr() % 256 // 4 :][:32].view(4, 8)
    with FakeTensorMode():
        fake = torch.empty(4, 8)
    is_bindable = cpp._extension().is_bindable
    for good in (x, x[:1].t(), x[0, 0], x[1:1], x.t()[:0], torch.nn.Parameter(x), -5):
        assert is_bindable(good), good
    awkward = (x[1:], x.t(), x[:, :4], x[:1].expand(4, 8), x._neg_view())
    unreadable = (x.to_sparse(), x.to("meta"), fake, x.view([1] * 8 + [32]), True, 2**63, None)
    for bad in (*awkward, *unreadable):
        assert not is_bindable(bad), bad


@pytest.fixture(scope="module")
def example():
    """The examples, built as a user would build them: against the installed CMake package."""
    prefix = f"-DCMAKE_PREFIX_PATH={installed()}"
    return build("examples", "runtime_cpp/examples", prefix) / "two_profiles"


@pytest.mark.parametrize("name", ["two_profiles", "generate"])
def test_the_examples_link_neither_python_nor_torch(example, name):
    if not example.with_name(name).exists():
        pytest.skip("needs libjansson-dev and libxxhash-dev")
    libraries = [line.split()[0] for line in shell("ldd", example.with_name(name)).splitlines()]
    assert any(name.startswith("libc.") for name in libraries)
    words = ("python", "torch", "c10", "cuda", "tensorrt")
    assert not [name for name in libraries if any(word in name for word in words)]


@pytest.mark.gpu
def test_the_example_gives_the_python_result(example, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
    profiles = [{"shape": (2, 8)}, {"min_shape": (3, 8), "opt_shape": (4, 8), "max_shape": (6, 8)}]
    inputs = [trtcompile.Input(profiles=profiles)]
    (engine,) = trtcompile.compile(model.cuda(), inputs, runtime="python", min_block_size=1).engines
    (tmp_path / "model.engine").write_bytes(engine.plan)
    library = Path(importlib.util.find_spec("tensorrt_rtx_libs").origin).parent
    printed = shell(example, tmp_path / "model.engine", library / "libtensorrt_rtx.so.1")

    for line, (profile, count) in zip(printed.splitlines(), enumerate((2, 6)), strict=True):
        heading, values = line.split(":")
        assert heading == f"profile {profile} ({count}, 3)"
        x = (torch.arange(count * 8, device="cuda") % 7).float().view(count, 8)
        result = torch.tensor([float(value) for value in values.split()])
        torch.testing.assert_close(result, engine(x).flatten().cpu(), rtol=0, atol=0)
