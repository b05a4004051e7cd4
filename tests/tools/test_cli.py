"""Each command does its job, and meets bad input with one message."""

import json
import subprocess
import sys

import pytest
import torch
from harness import DEVICE, compile_model, ranged
from torch import nn

import trtcompile
from trtcompile.tools import cli
from trtcompile.tools.cli import building, parsing, timing


class Model(nn.Module):
    def forward(self, x, extra, *, scale):
        return torch.lgamma((x * scale + extra["bias"]).relu() + 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    args = torch.randn(4, 3), {"bias": torch.randn(3)}
    shapes = {"x": {0: torch.export.Dim("rows")}, "extra": {"bias": None}, "scale": None}
    program = torch.export.export(Model(), args, {"scale": 2.0}, dynamic_shapes=shapes)
    torch.export.save(program, folder / "model.pt2")
    build = f"build {folder}/model.pt2 -o {folder}/model.trtc --external-data"
    build += " --profile one x=1,3 --profile many x=2:8:16,3"
    build += " --option min_block_size=1 --option cuda_graphs=false"
    assert cli.main([*build.split(), *["--warmup"] * (DEVICE.type == "cuda")]) == 0
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(line):
        capsys.readouterr()
        try:
            status = cli.main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_build(folder):
    module = trtcompile.load(folder / "model.trtc")
    assert module.profile_table.names == ("one", "many")
    assert [x.ranges[1] for x in module.profile_table.inputs] == [
        ((2, 8, 16), (3, 3, 3)),
        ((3, 3, 3),),
    ]
    assert not module.placement.options.cuda_graphs
    assert (len(module.engines), module.report.fallback_ops) == (1, ["aten.lgamma.default"])
    call, shapes = timing._sample_call(module, 1, "max")
    assert shapes == {"x": [16, 3], "extra['bias']": [3]}
    assert (
        module.route(module.artifact.signature.flatten((), call), -1).destination.call.profile == 1
    )
    if DEVICE.type == "cuda":
        assert module.engines[0].artifact.kernels
        torch.testing.assert_close(module(**call), Model()(**call), rtol=1e-4, atol=1e-4)


def test_build_for_named_targets(run):
    line = "build model.pt2 -o two.trtc --profile a x=2,3 --option precision=float16"
    line += " --option min_block_size=1 --compute-capability 8.9 --compute-capability 8.6"
    assert run(line)[0] == 0
    assert "8.6, 8.9" in run("inspect two.trtc")[1]


@pytest.mark.parametrize("typed", ["x=1x3", "x=(1, 3)", "x=1, 3", "x=[1,3,]"])
def test_shapes_as_people_type_them(typed):
    for words in ([typed], typed.split()):
        assert building._profile(["a", *words]) == ("a", {"x": [(1, 1, 1), (3, 3, 3)]})


@pytest.mark.parametrize("typed", ["x=1,3 y=4", "x=1x3,y=4", "x=(1, 3), y=[4]"])
def test_a_profile_without_a_name_in_one_word(typed):
    assert building._profile([typed]) == (None, {"x": [(1,) * 3, (3,) * 3], "y": [(4,) * 3]})


def test_options_as_people_type_them():
    typed = "cache=0 verify=1 tune=True cuda_graphs=false min_block_size=1 profiling_verbosity=none"
    parsed = parsing.options(typed.split())
    assert list(map(repr, parsed.values())) == ["False", "True", "True", "False", "1", "'none'"]
    for typed, expected in [
        ("precision=BF16", torch.bfloat16),
        ("weight_dtype=fp8", torch.float8_e4m3fn),
        ("workspace_size=1e9", 10**9),
        ("unquantized_modules=lm_head", ["lm_head"]),
        ("torch_executed_ops=[aten.mul, aten.add.Tensor]", ["aten.mul", "aten.add.Tensor"]),
        ('torch_executed_ops=["aten.mul"]', ["aten.mul"]),
        ("compute_capabilities=8.6,sm_89,120,current", ["8.6", "8.9", "12.0", "current"]),
    ]:
        assert repr(*parsing.options([typed]).values()) == repr(expected)


def test_import_takes_a_file(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "users_ops.py").write_text("print('registered')")
    assert (
        run(f"bench model.trtc --device cpu --import {tmp_path}/users_ops.py")[1] == "registered\n"
    )


def test_build_with_buckets(run, folder):
    line = "build model.pt2 -o padded.trtc --profile a x=2:4:8x3 --option min_block_size=1"
    assert run(f"{line} --buckets x:0=4, 8 --pad-value x=-1.5 --multiple-of x:0=2")[0] == 0
    assert trtcompile.load("padded.trtc").profile_table.inputs[0].buckets == (((0, (4, 8)),), -1.5)
    out = run("inspect padded.trtc")[1]
    assert "x:0=4,8" in out and "a multiple of 2" in out
    assert "Profile 2 of engine_0 is built for exactly x=8,3" in run("extract padded.trtc -o p")[2]


def test_a_file_with_variants(run, folder):
    inputs = [ranged((2,), ((3, 4, 5),))]
    fast = compile_model(lambda x: x.sin() if x.shape[0] > 2 else x.cos(), inputs, engines=2)
    trtcompile.save(fast, folder / "variants.trtc")
    served = " for profile 1 with args_0=3:4:5; needs"
    assert served in run("inspect variants.trtc")[1]
    status, out, err = run("extract variants.trtc -o both")
    assert (status, out.count(".engine")) == (0, 2) and served in err and "PyTorch" not in err
    if DEVICE.type == "cuda":
        status, out, _ = run("check variants.trtc")
        assert (status, out.count("passed")) == (0, 2) and "profile 1: passed" in out


def test_inspect(run):
    status, out, _ = run("inspect model.trtc")
    assert status == 0
    for expected in ("many x=2:8:16,3 extra['bias']=3", "aten.lgamma", "engine_0", ".data"):
        assert expected in out
    assert "engine_0     takes (x, extra_bias), gives (" in out
    assert "runs in C++  no; it needs PyTorch for aten::lgamma" in out
    assert "Runtime" not in out
    assert json.loads(run("inspect model.trtc --json")[1])["table"]["profiles"] == ["one", "many"]


def test_extract(run, folder):
    status, out, err = run("extract model.trtc -o plans/raw")
    assert (status, out) == (0, "plans/raw/engine_0.engine\n")
    assert "PyTorch" in err and "engine_0 takes (x, extra_bias)" in err
    assert (folder / out.strip()).read_bytes() == trtcompile.load("model.trtc").engines[0].plan


@pytest.mark.gpu
def test_bench(run):
    status, out, err = run("bench model.trtc --calls 5 --runtime python --cuda-graphs --json")
    assert status == 0, err
    result = json.loads(out)
    assert (result["runtime"], result["cuda_graphs"]) == ("python", True)
    assert [row["shapes"]["x"] for row in result["profiles"]] == [[1, 3], [8, 3]]
    for row in result["profiles"]:
        assert 0 < row["latency_us"]["p50"] <= row["latency_us"]["p99"]
    status, out, err = run("bench model.trtc --calls 5 --profile many --at max")
    assert status == 0, err
    assert out.splitlines()[-1].startswith("1 many") and "x=16,3" in out
    assert "no profile 'few'" in run("bench model.trtc --profile few")[2]


def test_doctor(run):
    status, out, err = run("doctor")
    rows = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert (rows["torch"], rows["reference"]) == (torch.__version__, "works"), out
    if DEVICE.type == "cuda":
        assert (status, rows["python"]) == (0, "works"), out
    else:
        assert (status, rows["python"]) == (1, "does not work: it needs a GPU")
        assert "can be compiled and saved" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("build model.pt2", "required: -o"),
        ("build absent.pt2 -o x", "no file absent.pt2"),
        ("build model.trtc -o x", "as an exported program"),
        ("build model.pt2 -o absent/x", "no folder absent"),
        ("build model.pt2 -o x", "no upper bound"),
        ("build model.pt2 -o x --profile a", "followed by INPUT=SHAPE"),
        ("build model.pt2 -o x --profile a y=1,3", "no input 'y', only x, extra['bias']"),
        ("build model.pt2 -o x --profile a x=1:2,3", "neither a size nor"),
        ("build model.pt2 -o x --profile a x=3:2:4,3", "not in the order"),
        ("build model.pt2 -o x --profile a x=3", "rank 2"),
        ("build model.pt2 -o ./model.pt2", "is the input"),
        ("build model.pt2 -o .", "is a folder"),
        ("build model.pt2 -o x --profile a x=2,3 x=4,3", "gives 'x' twice"),
        ("build model.pt2 -o x --profile a x=2,,3", "neither a size nor"),
        ("build model.pt2 -o x --option cache=0 --option cache=1", "gives 'cache' twice"),
        ("build model.pt2 -o x --option cache=2", "must be bool"),
        ("build model.pt2 -o x --buckets x=2,4", "as in x:0=2,4"),
        ("build model.pt2 -o x --buckets y:0=2,4", "no input 'y'"),
        ("build model.pt2 -o x --profile a x=2:4:8,3 --buckets x:0=2,4", "does not reach"),
        ("build model.pt2 -o x --profile a x=2:4:8,3 --multiple-of x:0=4", "not a multiple of 4"),
        ("build model.pt2 -o x --option cach=false", "Did you mean 'cache'"),
        ("build model.pt2 -o x --option cache", "NAME=VALUE"),
        ("build model.pt2 -o x --profile a x=2,3 --compute-capability 1.0", "holds '1.0'"),
        ("build model.pt2 -o x --import absent_module", "Cannot import absent_module"),
        ("inspect model.pt2", "not saved by trtcompile"),
        ("inspect absent.trtc", "No such file"),
        ("inspect .", "is a folder. Give a file, such as"),
        ("extract model.trtc -o model.pt2", "File exists"),
        ("bench model.trtc --calls 0", "1 or more"),
        ("bench model.trtc --device cpu", "only on a GPU"),
        ("doctor now", "unrecognized arguments"),
    ],
)
def test_bad_input(run, folder, line, message):
    status, out, err = run(line)
    assert status in (1, 2) and not out
    assert message in err and err.count("\n") == 1
    assert not (folder / "x").exists()


@pytest.mark.parametrize("command", ["build", "inspect", "bench", "extract", "doctor"])
def test_help(run, command):
    status, out, _ = run(f"{command} --help")
    assert status == 0 and getattr(cli, command).__doc__ in out


def test_as_a_process():
    line = [sys.executable, "-m", "trtcompile", "inspect", __file__]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
