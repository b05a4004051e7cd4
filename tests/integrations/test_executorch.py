"""A .pte file that was exported with no GPU gives eager's results in ExecuTorch's C++ runtime.

TRTCOMPILE_TEST_PTE names a folder that keeps the files, for a machine that cannot export them.
"""

import os
from pathlib import Path

import pytest
import torch
from harness import assert_close, ranged
from native import PLACES, Program, Refused, installed
from torch import nn
from torch.export import Dim, export

from trtcompile import Input, TrtCompileError

PROFILES = [
    {"name": "few", "min_shape": (1, 8), "opt_shape": (2, 8), "max_shape": (4, 8)},
    {"name": "many", "min_shape": (3, 8), "opt_shape": (8, 8), "max_shape": (16, 8)},
]


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", (torch.arange(64.0).view(8, 8) % 7 - 3) / 8)
        self.register_buffer("calls", torch.full((8,), 2.0))

    def forward(self, x, bias):
        self.calls += 1
        y = (x @ self.weight).tanh() + bias * self.calls
        return y.repeat(2, 1), y.argmax(1)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.ones(1, 1, 4, 8))

    def forward(self, x, slot):
        self.cache.index_copy_(2, slot, x.sum(0).view(1, 1, 1, 8))
        return ((x + self.cache.sum((0, 1, 2))).tanh().repeat(2, 1)[1:] * 3,)


@pytest.fixture
def exported(tmp_path, monkeypatch, place):
    """Returns the path of the .pte file, and its engines for the host."""

    def exported(name, model, second, delegates, on_gpu=False, **options):
        folder = Path(os.environ.get("TRTCOMPILE_TEST_PTE") or tmp_path)
        if (path := folder / f"{name}.pte").exists() and place == "gpu":
            return path, ()
        exir = pytest.importorskip("executorch.exir")
        from executorch.exir.passes import MemoryPlanningPass
        from executorch.exir.passes.propagate_device_config import PropagateDeviceConfig

        from trtcompile.integrations.executorch import TrtCompilePartitioner, partitioner

        engines, rewrite = [], partitioner.with_calls

        def keep_engines(program, artifact):
            engines.extend(artifact.engines)
            return rewrite(program, artifact)

        monkeypatch.setattr(partitioner, "with_calls", keep_engines)
        shapes = {0: Dim("rows", max=16)}, None
        program = export(model, (torch.randn(4, 8), second), dynamic_shapes=shapes)
        ours = TrtCompilePartitioner([Input(profiles=PROFILES), second], **options)
        edge = exir.to_edge_transform_and_lower(program, partitioner=[ours])
        graph = str(edge.exported_program().graph)
        assert graph.count("executorch_call_delegate]") == len(ours.report.engines) == delegates
        config = exir.ExecutorchBackendConfig(
            propagate_device_config=PropagateDeviceConfig(on_gpu, on_gpu),
            memory_planning_pass=MemoryPlanningPass(alloc_graph_input=not on_gpu),
        )
        lowered = edge.to_executorch(config)
        path.write_bytes(lowered.buffer)
        lowered.write_tensor_data_to_file(folder)
        return path, engines

    return exported


def text(value):
    return torch.tensor([*value.encode()], dtype=torch.uint8)


def assert_like_eager(cpp, eager, rows, second, where="host"):
    reply = cpp("run", where, x=(x := torch.randn(rows, 8)), second=second)
    assert all(name.startswith(where) for name in reply)
    assert_close(tuple(reply.values()), eager(x, second))


@pytest.mark.parametrize("place", PLACES)
def test_a_whole_model_with_two_profiles_and_a_data_file(exported, place, capfd):
    bias, eager = torch.randn(8), Whole()
    path, engines = exported("whole", Whole(), bias, 1, data_file="engines")
    data = path.with_name("engines.ptd")
    assert path.stat().st_size < 10_000 < data.stat().st_size
    with Program("drive_executorch", place, engines) as cpp:
        with pytest.raises(Refused, match="InvalidProgram"):
            cpp("open", path)
        assert "Load it with its own .ptd file" in capfd.readouterr().err
        cpp("open", f"{path}\n{data}", warm_up=torch.tensor(True))
        for rows in (1, 4, 16, 4, 4):
            assert_like_eager(cpp, eager, rows, bias)

        cpp("set", profile=text("many"))
        assert_like_eager(cpp, eager, 4, bias)
        assert [x for x, _ in cpp.evaluator.runs[-2:]] == [0, 1] * (place == "host")
        for bad in ({"profil": 0}, {"warm_up": 1}, {"device": -1}):
            with pytest.raises(Refused, match="InvalidArgument"):
                cpp("set", **bad)
        with pytest.raises(Refused, match="InvalidArgument"):
            assert_like_eager(cpp, eager, 2, bias)
        assert "outside the pinned profile 1" in capfd.readouterr().err
        cpp("open", f"{path}\n{data}", profile=text("auto"), cuda_graphs=torch.tensor(False))
        assert_like_eager(cpp, Whole(), 2, bias)


@pytest.mark.parametrize("place", PLACES)
def test_a_split_model_with_a_cache(exported, place):
    options = {"torch_executed_ops": {"aten.tanh"}, "min_block_size": 1}
    path, engines = exported("split", Cached(), torch.tensor([0]), 2, **options)
    with Program("drive_executorch", place, engines) as cpp:
        cpp("open", path)
        eager = Cached()
        for rows, slot in ((1, 2), (16, 0), (5, 3), (5, 1), (5, 2)):
            assert_like_eager(cpp, eager, rows, torch.tensor([slot]))


@pytest.mark.parametrize("place", PLACES)
def test_tensors_stay_on_the_gpu_and_on_the_callers_stream(exported, place):
    bias, eager = torch.randn(8), Whole()
    path, engines = exported("resident", Whole(), bias, 1, on_gpu=True, device="cuda:0")
    with Program("drive_executorch", place, engines) as cpp:
        cpp("open", path)
        for rows in (3, 16, 3, 3):
            assert_like_eager(cpp, eager, rows, bias, where="gpu")


@pytest.mark.parametrize("place", PLACES)
def test_the_python_runtime_takes_the_backend_and_its_options(exported, place, capfd):
    runtime = pytest.importorskip("executorch.runtime").Runtime.get()
    from trtcompile.integrations.executorch import load_backend

    set_options = load_backend(installed() / "lib/libtrtcompile_executorch.so", profile="many")
    assert runtime.backend_registry.is_available("TrtCompileBackend")
    for bad in ({"profile": 0.5}, {"warm_up": "yes"}, {"graphs": True}, {"device": 2**40}):
        with pytest.raises(TrtCompileError, match="does not take"):
            set_options(**bad)
    bias, x = torch.randn(8), torch.randn(4, 8)
    path, _ = exported("single", Whole(), bias, 1)
    if place == "gpu":
        method = runtime.load_program(path).load_method("forward")
        assert_close(tuple(method.execute([x, bias])), Whole()(x, bias))
        with pytest.raises(RuntimeError):
            method.execute([x[:2], bias])  # which only "few" takes
    set_options(device=99)
    with pytest.raises(RuntimeError):
        runtime.load_program(path).load_method("forward")
    assert "driver" in capfd.readouterr().err  # there is none, or it has no such device
    set_options(device=0, profile="auto")


def test_what_cannot_be_delegated():
    exir = pytest.importorskip("executorch.exir")
    from trtcompile.integrations.executorch import TrtCompilePartitioner

    for options, message in [
        ({"device": "mps"}, "like 'cuda:0'"),
        ({"data_file": "out/engines"}, "without a folder"),
        ({"dryrun": True}, "no engines"),
        ({"precison": torch.half}, "precison"),
    ]:
        with pytest.raises(TrtCompileError, match=message):
            TrtCompilePartitioner([ranged((2,))], **options)
    with pytest.raises(TrtCompileError, match="not to to_backend"):
        exir.to_edge(export(nn.ReLU(), (torch.ones(2),))).to_backend(TrtCompilePartitioner())
