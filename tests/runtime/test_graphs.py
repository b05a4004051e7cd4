"""CUDA graphs, ours and the caller's, replay rightly in any order and outlive what they use."""

import ctypes
import gc
import subprocess
import sys
from pathlib import Path

import contract
import pytest
import torch
from contract import (
    CALLS,
    Dense,
    SizeAsData,
    Split,
    build,
    check,
    during_captures,
    gpu,
    gpu_runtimes,
    models,
    repeat,
    rows,
    shared,
)
from harness import compile_model, ranged

import trtcompile
from trtcompile.errors import TensorRTError
from trtcompile.runtime.executors.plan import MAX_SHAPE_CHANGES
from trtcompile.target.target import IGNORE_VARIABLE


@gpu_runtimes
@pytest.mark.parametrize("kind", [SizeAsData, Split])
def test_graphs_of_one_context_replay_in_any_order(runtime, kind):
    model, fast = shared(kind, runtime)
    for count in (5, 9, 16):
        repeat(model, fast, count, runtime)
    for step, count in enumerate((5, 16, 9, 5, 7, 9, 16, 5)):  # 7 is enqueued in between
        check(model, fast, rows(count, runtime), f"step {step}")


@pytest.mark.parametrize(
    "runtimes", [("python", "python"), ("python", "cpp"), ("cpp", "python")], ids="-".join
)
@gpu
def test_graphs_leave_other_engines_intact(runtimes):
    """With ints as shape tensors, these calls write a number of rows over the other's 2.0."""
    twins = [(*build(Split, runtime), runtime) for runtime in runtimes]
    for model, fast, runtime in twins:
        for count in (5,) * CALLS + (9,) * CALLS + (16,) * CALLS + (5, 16, 9, 5, 7, 9, 16, 5):
            check(model, fast, rows(count, runtime))
    for _, fast, runtime in twins:
        for count in (5,) * CALLS + (9,) * CALLS:
            fast.engines[1](rows(1, runtime)[0], count)
    for model, fast, runtime in twins:
        repeat(model, fast, 4, runtime)


@gpu_runtimes
def test_a_plan_with_a_shape_tensor_input_runs_but_is_never_captured(runtime, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(IGNORE_VARIABLE, "SHAPE_TENSOR_USE_AFTER_FREE")
        model, fast = build(Split, runtime, verify=False)
    engine = fast.engines[1]
    for count in (5, 9, 2, 5):
        repeat(model, fast, count, runtime)
    row = rows(1, runtime)[0]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        row + 1
        with pytest.raises(TensorRTError, match="its plan takes a shape tensor"):
            engine(row, 5)
    assert torch.equal(engine(row, 5), row.expand(5, 8) * 2)


@gpu_runtimes
@pytest.mark.parametrize(
    "options",
    [{"cuda_graphs": False}, {"max_cuda_graphs": 1, "specialize_kernels": False}],
    ids=str,
)
def test_with_few_graphs_or_none(runtime, options):
    model, fast = build(Dense, runtime, **options)
    for count in (2, 4, 2):
        repeat(model, fast, count, runtime)


@gpu_runtimes
@models
def test_inside_the_callers_graph(runtime, kind):
    model, fast = shared(kind, runtime)
    x = rows(16, runtime)
    repeat(model, fast, 16, runtime)
    check(model, fast, rows(5, runtime))  # the capture finds the context at another shape
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = fast(x)
    for count in (16, 5, 4):
        check(model, fast, rows(count, runtime))
        x.copy_(rows(16, runtime))
        graph.replay()
        assert torch.equal(output, model(x)), f"after a call with {count} rows"


@gpu_runtimes
@models
def test_graphs_outlive_the_renewal_of_their_context(runtime, kind):
    model, fast = build(kind, runtime, max_cuda_graphs=2)
    x, graph = rows(16, runtime), torch.cuda.CUDAGraph()
    repeat(model, fast, 16, runtime)
    with torch.cuda.graph(graph):
        output = fast(x)
    for change in range(3 * MAX_SHAPE_CHANGES):
        check(model, fast, rows(5 + change % 2, runtime), f"change {change}")
        kept = 16 if change < 2 * MAX_SHAPE_CHANGES else 7  # repeats, and so keeps its graph
        check(model, fast, rows(kept, runtime), f"change {change}")
    x.copy_(rows(16, runtime))
    graph.replay()
    assert torch.equal(output, model(x))


@gpu_runtimes
def test_changing_shapes_does_not_leak(runtime):
    def allocated():
        """The bytes that malloc has handed out, as `mallinfo2` gives them."""
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = type(
            "Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]}
        )
        return mallinfo().n[7]

    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    model = torch.nn.Sequential(*[layer] * 4).half().eval()
    inputs = [ranged((2, (2, 8, 16), 64), dtype=torch.half)]
    fast = compile_model(model, inputs, runtime=runtime, cuda_graphs=False, verify=False)
    # The optimum has a context of its own, whose shape never changes.
    calls, marks = [torch.randn(2, n, 64, device="cuda").half() for n in (7, 16)], []
    for _ in range(6):
        for change in range(MAX_SHAPE_CHANGES):
            fast(calls[change % 2])
        marks.append(allocated())
    assert marks[-1] - marks[1] < 2 << 20


@gpu_runtimes
def test_a_models_graphs_share_one_pool_and_give_it_back(runtime):
    def pools():
        gc.collect()
        torch.cuda.empty_cache()
        return {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} - {(0, 0)}

    before = pools()
    model, fast = build(Split, runtime, max_cuda_graphs=2)
    for count in (5, 9, 16, 5):
        repeat(model, fast, count, runtime)
    assert len(pools() - before) == 1
    for count in (16, 5):  # the cache was emptied, and the graphs still have their memory
        repeat(model, fast, count, runtime)
    del fast
    assert not pools() - before


@gpu_runtimes
def test_a_model_whose_capture_fails_goes_on_running(runtime, monkeypatch, caplog):
    model, fast = build(Split, runtime)
    with monkeypatch.context() as patch:
        during_captures(patch, lambda: torch.cuda.current_stream().synchronize())
        repeat(model, fast, 5, runtime)
    assert "cannot be one CUDA graph" in caplog.text
    repeat(model, fast, 9, runtime)
    repeat(*build(Split, runtime), 5, runtime)
    assert caplog.text.count("cannot be one CUDA graph") == 1


ENDING = """
import gc, runpy, sys, torch
suite, runtime = runpy.run_path(sys.argv[1]), sys.argv[2]
kept, dropped = (suite["build"](suite[kind], runtime) for kind in ("Split", "Dense"))
for pair in (kept, dropped):
    suite["repeat"](*pair, 4, runtime)
x = suite["rows"](4, runtime)
with torch.cuda.graph(torch.cuda.CUDAGraph()):  # a collection may come at any time
    x + 1
    del pair, dropped
    gc.collect()
print("survived a capture")
cycle = [kept]
cycle.append(cycle)
torch.cuda._sleep(100_000_000)
kept[1](x)
"""


@gpu_runtimes
def test_models_end_cleanly_in_a_capture_and_at_exit(runtime):
    home = Path(trtcompile.__file__).parents[1]  # so that the child imports the same copy
    command = [sys.executable, "-c", ENDING, contract.__file__, runtime]
    child = subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0 and "survived" in child.stdout, child.stdout + child.stderr
    assert "Exception ignored" not in child.stderr and "leaked" not in child.stderr, child.stderr
