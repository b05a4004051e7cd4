"""Files of format 1 keep loading, and no damage to a file gets past `load`."""

import copy
import errno
import json
import lzma
import os
import random
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import xxhash
from harness import DEVICE, assert_matches, compile_model, stand_in

import trtcompile
from trtcompile import Input, TrtCompileError
from trtcompile.artifact.format import container, values
from trtcompile.target.library import library

SOURCE = Path(__file__).with_name("format_1.py")
format_1 = runpy.run_path(str(SOURCE))

pytestmark = pytest.mark.skipif(
    not str(library()).startswith("TensorRT-RTX 1.6.1."),
    reason="the fixture's engines are for RTX 1.6.1",
)


@pytest.fixture(scope="module")
def original():
    return lzma.decompress(SOURCE.with_suffix(".trtc.xz").read_bytes())


@pytest.fixture
def path(tmp_path, original):
    (path := tmp_path / "model.trtc").write_bytes(original)
    return path


def load(path):
    return trtcompile.load(path, device="cpu")


def rewrite(path, change):
    """Changes the document, and makes the checksums agree."""
    _, document, parts, _ = container.read(path)
    change(document)
    container.Packed("model", document, parts).write(path, durable=False)


def step(document, kind):
    return next(step for step in document["program"]["steps"] if step["kind"] == kind)


def test_the_fixture_means_what_it_did(path):
    """Torch stands in for the two engines, so that all the rest is checked with no GPU."""
    loaded, model = load(path), format_1["Model"]()
    assert loaded.profile_table.names == ("one", "many")
    assert loaded.report.fallback_ops.count("aten.lgamma.default") == 1
    assert [x.num_optimization_profiles for x in loaded.engines] == [2, 2]

    def second(inputs):
        hidden, total = inputs.values()
        total = total + hidden.mean(0)
        return [total, hidden * 2 + total]

    stand_in(loaded.engines[0], lambda inputs: [(inputs["x"] @ model.weight).relu() / 2 + 1])
    stand_in(loaded.engines[1], second)
    for rows in (1, 16, 3):
        x = torch.randn(rows, 8)
        ours, theirs = loaded(x, scale=0.5), model(x, scale=0.5)
        assert ours["rest"] == theirs["rest"]
        torch.testing.assert_close([ours["y"], loaded.total], [theirs["y"], model.total])


def test_the_fixture_of_format_2_means_what_it_did(tmp_path):
    source, path = SOURCE.with_name("format_2.py"), tmp_path / "model.trtc"
    path.write_bytes(lzma.decompress(source.with_suffix(".trtc.xz").read_bytes()))
    loaded, model = trtcompile.load(path), runpy.run_path(str(source))["Model"]()
    stand_in(loaded.engines[0], lambda inputs: [inputs["x"].cos().T.contiguous()])
    stand_in(loaded.engines[1], lambda inputs: [inputs["x"].sin().T.contiguous()])
    for rows in (3, 8, 9):
        x = torch.randn(rows, 3, device=loaded.device)
        torch.testing.assert_close(loaded(x, unread=1), model(x), check_stride=True)
    assert loaded.serving_stats()["calls_by_bucket"] == {"4x3": 1, "8x3": 1, "16x3": 1}


NEW_PROCESS = """
import runpy, sys, torch, trtcompile
path, source, *runtimes = sys.argv[1:]
for runtime in runtimes:
    loaded = trtcompile.load(path, runtime=runtime)
    assert len(loaded.engines) == 2 and str(loaded.report)
    if not torch.cuda.is_available():
        try:
            loaded(torch.ones(1, 8), scale=0.5)
        except trtcompile.TrtCompileError as error:
            print(error)
        continue
    model = runpy.run_path(source)["Model"]().cuda()
    loaded.warmup()
    for rows in (1, 1, 1, 16, 16, 16, 3, 1):
        x = torch.randn(rows, 8, device="cuda")
        ours, theirs = loaded(x, scale=0.5), model(x, scale=0.5)
        assert ours["rest"] == theirs["rest"]
        pairs = [ours["y"], loaded.total], [theirs["y"], model.total]
        torch.testing.assert_close(*pairs, rtol=1e-4, atol=1e-4)
        assert [x.active_profile_index for x in loaded.engines] == [int(rows > 1)] * 2
    print("matched on", loaded.report.runtime)
stages = ("reference", "graph", "lowering", "network", "converters", "compiler", "trials")
assert not (found := [x for x in stages if f"trtcompile.{x}" in sys.modules]), found
"""


def in_a_new_process(path, *runtimes):
    line = [sys.executable, "-c", NEW_PROCESS, path, SOURCE, *runtimes]
    done = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("runtime", ["python", "cpp"])
def test_the_fixture_runs_in_a_new_process_without_the_compiler(path, runtime):
    assert in_a_new_process(path, runtime) == f"matched on {runtime}\n"


@pytest.mark.skipif(DEVICE.type == "cuda", reason="needs a machine with no GPU")
def test_the_fixture_loads_with_no_gpu_and_without_the_compiler(path):
    assert "only on a GPU" in in_a_new_process(path, "auto")


@pytest.mark.gpu
def test_a_model_loaded_on_the_cpu_moves_to_the_gpu(path):
    loaded, model = load(path).cuda(), format_1["Model"]().cuda()
    x = torch.randn(5, 8, device="cuda")
    ours, theirs = loaded(x, scale=0.5), model(x, scale=0.5)
    torch.testing.assert_close(ours["y"], theirs["y"], rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("runtime", ["python", "cpp"])
def test_an_engine_for_another_gpu_is_refused(tmp_path, runtime):
    other = "8.6" if torch.cuda.get_device_capability() < (8, 0) else "12.1"
    if torch.cuda.get_device_capability() >= (12, 0):
        pytest.skip("this GPU may run engines for every target")
    fast = compile_model(torch.relu, [torch.ones(4)], compute_capabilities=[other])
    trtcompile.save(fast, tmp_path / "other.trtc")
    with pytest.raises(TrtCompileError, match=f"compute capabilities {other}; this GPU's"):
        trtcompile.load(tmp_path / "other.trtc", runtime=runtime)


def test_the_model_of_the_fixture_still_round_trips(reload):
    model = format_1["Model"]()
    fast = compile_model(model, [Input(profiles=format_1["PROFILES"])], engines=2, fallbacks=None)
    assert_matches(reload(fast), model, (torch.randn(1, 8),), (torch.randn(7, 8),))


def test_the_names_of_size_arithmetic_are_those_of_the_specification():
    text = (Path(__file__).parents[2] / "docs" / "file-format.md").read_text()
    listed = text.partition("The functions are ")[2].partition(".\n")[0].split("`")[1::2]
    assert sorted(listed) == sorted(values.FUNCTIONS)


@pytest.mark.parametrize("external", [False, True])
def test_every_corruption_is_refused(path, external):
    trtcompile.save(load(path), path, external_data=external)
    generator = random.Random(external)
    for target in sorted(path.parent.iterdir()):
        good = target.read_bytes()
        manifest_end = 36 + int.from_bytes(good[12:20], "little")
        for trial in range(250):
            at = generator.randrange(generator.choice([36, manifest_end, len(good)]))
            span = generator.choice([1, 8, 4096])
            bad = [
                good[:at],
                good[:at] + bytes([good[at] ^ 1 << generator.randrange(8)]) + good[at + 1 :],
                good[:at] + generator.randbytes(span) + good[at + span :],
                good[:at] + good[at + span :],
                good[:at] + b"\xff" * span + good[at:],
                good + b"\0" * span,
            ][trial % 6]
            if bad != good:
                target.write_bytes(bad)
                with pytest.raises(TrtCompileError, match=r"truncated|damaged"):
                    load(path)
        target.write_bytes(good)
    assert len(load(path).engines) == 2


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_nonsense_with_good_checksums_is_refused_or_harmless(path):
    _, good, parts, _ = container.read(path)
    parts = [part[:256] for part in parts]  # only the plans are longer, and none is run
    attack = "x)\n    import os; os.abort()  # '\""
    wrong = [None, -1, 2**40, 2**70, 0.5, True, attack, [], [[]], {}, {attack: 1}, {"value": 999}]
    generator, refused = random.Random(0), 0
    for _ in range(500):
        document = copy.deepcopy(good)
        owner, key = generator.choice(list(places(document)))
        if generator.random() < 0.2:
            del owner[key]
        else:
            owner[key] = generator.choice(wrong)
        container.Packed("model", document, parts).write(path, durable=False)
        try:
            code = load(path).artifact.program.code.code
        except TrtCompileError:
            refused += 1
        else:
            assert "abort" not in code.replace(repr(attack), "")
    assert refused > 300


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("operator", {"name": "os::system"}, "os::system, which is not registered. Import"),
        ("operator", {"name": "aten::newer"}, "newer torch"),
        ("operator", {"name": "load_library::__call__"}, "not registered"),
        ("operator", {"name": "aten::add.Tensor(0)"}, "may not call"),
        ("operator", {"name": "aten::from_file"}, "may not call"),
        ("operator", {"name": "aten::from_file.out"}, "may not call"),
        ("operator", {"name": "aten::save"}, "may not call"),
        ("operator", {"name": "c10d::send"}, "may not call"),
        ("operator", {"name": "prim::Print"}, "may not call"),
        ("operator", {"name": "higher_order::print"}, "may not call"),
        ("operator", {"args": [{"operator": "aten::_print"}]}, "may not call"),
        ("operator", {"kwargs": {"dtype=print(1), layout": 1}}, "no keyword"),
        ("operator", {"kwargs": {"newer": 1}}, "but here it is aten::arange"),
        ("function", {"name": "eval"}, "no size arithmetic"),
        ("function", {"kind": "method"}, "no kind of step"),
        ("size", {"args": ["print(1)", 0]}, "expected Node"),
        ("engine", {"engine": 2}, "no index"),
        ("engine", {"args": []}, "given 0 inputs"),
    ],
)
def test_a_step_can_name_only_operators_and_arithmetic(path, kind, change, message):
    rewrite(path, lambda document: step(document, kind).update(change))
    with pytest.raises(TrtCompileError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["versions"].update(tensorrt="TensorRT-RTX 1.4.0.76"), "built by .* 1.4.0.76"),
        (lambda d: d["state"][0]["tensor"].update(shape=[2**50]), "32 bytes are no"),
        (lambda d: d["state"][0]["tensor"].update(part=0), "used twice"),
        (lambda d: d["table"]["conditions"].append({"holds": ["exit"], "text": ""}), "arithmetic"),
        (lambda d: d.update(data={"name": "../x.data", "checksum": ""}), "same folder"),
        (lambda d: d.update(data={"name": "/x.data", "checksum": ""}), "same folder"),
    ],
)
def test_sizes_names_and_versions_are_checked(path, change, message):
    rewrite(path, change)
    with pytest.raises(TrtCompileError, match=message):
        load(path)


def test_later_optional_fields_are_ignored(path):
    report = load(path).report

    def extend(d):
        owners = (
            d,
            d["options"],
            d["report"],
            d["report"]["engines"][0],
            d["engines"][0],
            d["table"],
        )
        for owner in (*owners, d["signature"], d["program"], step(d, "operator")):
            owner["later"] = {"unknown": 1}
        del d["options"]["cuda_graphs"]

    rewrite(path, extend)
    assert load(path).report == report


def test_foreign_and_newer_files(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT", 3)
        container.Packed("model", "anything").write(path)
    with pytest.raises(TrtCompileError, match=r"has format 3.*Upgrade"):
        load(path)
    torch.save(torch.ones(1), path)
    with pytest.raises(TrtCompileError, match="not saved by trtcompile"):
        load(path)
    huge = {"kind": "model", "parts": [{"bytes": 2**60, "xxh128": ""}], "document": {}}
    for manifest, message in [(json.dumps(huge), "truncated"), ("[" * 10**6, "not follow format")]:
        header = container._HEADER.pack(container.MAGIC, 1, len(manifest))
        path.write_bytes(
            header + xxhash.xxh128_digest(header + manifest.encode()) + manifest.encode()
        )
        with pytest.raises(TrtCompileError, match=message):
            load(path)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(TrtCompileError, match="not a regular file"):
        load(path)


def test_data_files(path):
    module = load(path)
    trtcompile.save(module, path, external_data=True)
    (old,) = path.parent.glob("*.data")
    old_bytes = old.read_bytes()
    assert path.stat().st_size < 10_000 < len(old_bytes)
    with pytest.raises(TrtCompileError, match="is a data file"):
        load(old)
    # Replacing a copy of the model's file leaves the data that the original needs.
    (other := path.with_name("copy.trtc")).write_bytes(path.read_bytes())
    trtcompile.save(module, other)
    assert old.exists()
    module.total.add_(1)
    trtcompile.save(module, path, external_data=True)
    (new,) = path.parent.glob("*.data")
    assert new != old and load(path).total[0] == 2
    new.write_bytes(old_bytes)
    with pytest.raises(TrtCompileError, match="is not the data file"):
        load(path)
    new.unlink()
    with pytest.raises(TrtCompileError, match=f"{new.name}, which is missing"):
        load(path)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("external", "finished"), [(False, 0), (True, 0), (True, 2)])
def test_a_full_disk_or_a_kill_leaves_the_old_model(path, monkeypatch, external, finished):
    """Each file takes two syncs, so after two the new data is in place and the model is not."""
    module = load(path)
    trtcompile.save(module, path, external_data=external)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    module.total.add_(1)

    def save_until(disaster):
        calls = iter(range(9))
        monkeypatch.setattr(os, "fsync", lambda _: next(calls) == finished and disaster())
        trtcompile.save(module, path, external_data=external)

    def fill():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(TrtCompileError, match="No space left"):
        save_until(fill)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
    if (child := os.fork()) == 0:
        try:
            save_until(lambda: os.kill(os.getpid(), signal.SIGKILL))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert load(path).total[0] == 1
