"""What every runtime must do. Values are small integers, so each result must be exact."""

import copy
import functools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import trtcompile
from trtcompile import Input, ProfileError, TrtCompileError, optimization_profile
from trtcompile.errors import TensorRTError
from trtcompile.library import LOGGER, trt
from trtcompile.profiles.input import Range
from trtcompile.profiles.table import InputSpec
from trtcompile.runtime.plan import MAX_SHAPE_CHANGES

gpu = pytest.mark.gpu
ON_GPU = [pytest.param("python", marks=gpu), pytest.param("cpp", marks=gpu)]
every_runtime = pytest.mark.parametrize("runtime", ["reference", *ON_GPU])
gpu_runtimes = pytest.mark.parametrize("runtime", ON_GPU)

#: A shape is enqueued, then captured, then replayed; a whole model may need one call more.
CALLS = 4
PROFILES = [
    {"name": "small", "min_shape": (0, 8), "opt_shape": (2, 8), "max_shape": (4, 8)},
    {"name": "large", "min_shape": (3, 8), "opt_shape": (16, 8), "max_shape": (32, 8)},
]


class Dense(nn.Module):
    engines = 1

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.arange(64.0).view(8, 8) % 5 - 2)

    def forward(self, x):
        return (x @ self.weight).relu() + 1


class SizeAsData(nn.Module):
    engines = 1

    def forward(self, x):
        return x * x.shape[0] + torch.arange(x.shape[0], device=x.device)[:, None]


class Split(nn.Module):
    """The second engine cannot read the number of rows from any tensor that it is given."""

    engines = 2

    def forward(self, x):
        row = torch.lgamma(x.sum(0).abs() + 1)
        return row.expand(x.shape[0], 8) * 2


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, 2, 8, 8))

    def forward(self, x, position):
        return self.cache.index_copy_(2, position, x).sum(2)


models = pytest.mark.parametrize("kind", [Dense, Split])


def device_of(runtime):
    return "cpu" if runtime == "reference" else "cuda"


def build(kind, runtime, **options):
    model = kind().to(device_of(runtime))
    inputs = [Input(profiles=PROFILES)]
    model.register_buffer("anchor", torch.zeros(0, device=device_of(runtime)))  # names the device
    fast = trtcompile.compile(model, inputs, runtime=runtime, min_block_size=1, **options)
    assert len(fast.engines) == kind.engines, str(fast.report)
    return model, fast


shared = functools.cache(build)


def rows(count, runtime, width=8):
    return torch.randint(-4, 5, (count, width), device=device_of(runtime)).float()


def check(model, fast, x, note=""):
    note = f"{type(model).__name__} at {tuple(x.shape)} {note}"
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0, msg=lambda m: f"{note}: {m}")


def repeat(model, fast, count, runtime):
    for call in range(CALLS):
        check(model, fast, rows(count, runtime), f"call {call}")


def active(fast):
    (profile,) = {engine.active_profile_index for engine in fast.engines}
    return profile


@every_runtime
def test_selection_takes_the_first_fit_whatever_came_before(runtime):
    model, fast = shared(Dense, runtime)
    assert fast.engines[0].num_optimization_profiles == 2
    for count, profile in [(16, 1), (4, 0)] * CALLS:
        check(model, fast, rows(count, runtime))
        assert active(fast) == profile


@every_runtime
@models
def test_warming_up_leaves_the_active_profile_alone(runtime, kind):
    model, fast = shared(kind, runtime)
    check(model, fast, rows(2, runtime))
    fast.warmup()
    assert active(fast) == 0
    for count, profile in [(16, 1), (2, 0)] * CALLS:
        check(model, fast, rows(count, runtime))
        assert active(fast) == profile


@every_runtime
def test_an_engine_can_be_pinned(runtime):
    model, fast = shared(Dense, runtime)
    (engine,) = fast.engines
    repeat(model, fast, 4, runtime)
    try:
        engine.set_active_profile(1)
        assert not engine.auto_select_profiles
        repeat(model, fast, 4, runtime)
        with pytest.raises(ProfileError, match="outside the pinned"):
            fast(rows(2, runtime))
        with pytest.raises(ProfileError, match="no profile 2"):
            engine.set_active_profile(2)
    finally:
        engine.auto_select_profiles = True
    assert engine.active_profile_index == 1
    check(model, fast, rows(4, runtime))
    assert engine.active_profile_index == 0


@every_runtime
@models
def test_pins_nest_and_are_restored(runtime, kind):
    model, fast = shared(kind, runtime)

    def serving():
        check(model, fast, rows(4, runtime))
        return active(fast)

    with optimization_profile(fast, "large"):
        assert serving() == 1
        with optimization_profile(fast, "auto"):
            assert serving() == 0
        with pytest.raises(ProfileError, match="pinned"), optimization_profile(fast, 0):
            fast(rows(16, runtime))
        assert serving() == 1
    assert serving() == 0


BAD_INPUTS = {
    "too large": (lambda x: [x.repeat(9, 1)], ProfileError, r"\(36, 8\), which fits no profile"),
    "static axis": (lambda x: [x[:, :7].clone()], ProfileError, "axis 1 is 8 in every profile"),
    "rank": (lambda x: [x[0]], ProfileError, "takes rank 2"),
    "rank 9": (lambda x: [x.view(*[1] * 7, 4, 8)], ProfileError, "takes rank 2"),
    "dtype": (lambda x: [x.half()], TrtCompileError, "has dtype torch.float16"),
    "unknown dtype": (lambda x: [x.double()], TrtCompileError, "has dtype torch.float64"),
    "device": (lambda x: [x.to("meta")], TrtCompileError, "is on device meta"),
    "sparse": (lambda x: [x.to_sparse()], TrtCompileError, "must be a dense tensor"),
    "int": (lambda x: [3], TrtCompileError, "not int"),
    "none": (lambda x: [None], TrtCompileError, "not NoneType"),
    "count": (lambda x: [x, x], TrtCompileError, "Expected 1 inputs"),
}


@every_runtime
@pytest.mark.parametrize("case", BAD_INPUTS)
def test_a_bad_input_is_named_and_does_no_harm(runtime, case):
    model, fast = shared(Dense, runtime)
    spoil, error, message = BAD_INPUTS[case]
    with pytest.raises(error, match=message) as raised:
        fast.engines[0](*spoil(rows(4, runtime)))
    assert raised.type is error
    check(model, fast, rows(4, runtime))


@gpu_runtimes
def test_a_cpu_tensor_is_refused(runtime):
    with pytest.raises(TrtCompileError, match="is on device cpu"):
        shared(Dense, runtime)[1](torch.zeros(4, 8))


@gpu_runtimes
def test_a_damaged_plan_is_refused_until_it_is_replaced(runtime):
    model, fast = build(Dense, runtime)
    (engine,) = fast.engines
    plan = engine.plan
    for damaged in (b"", b"not a plan" * 100, plan[: len(plan) // 2]):
        engine.plan = damaged
        with pytest.raises(
            TensorRTError, match=r"could not load the engine.*deserialize"
        ) as raised:
            fast(rows(4, runtime))
        assert raised.type is TensorRTError
    engine.plan = plan
    check(model, fast, rows(4, runtime))


@every_runtime
@pytest.mark.parametrize("kind", [SizeAsData, Split])
def test_graphs_of_one_context_replay_in_any_order(runtime, kind):
    model, fast = shared(kind, runtime)
    for count in (5, 9, 16):
        repeat(model, fast, count, runtime)
    for step, count in enumerate((5, 16, 9, 5, 7, 9, 16, 5)):  # 7 is enqueued in between
        check(model, fast, rows(count, runtime), f"step {step}")


@pytest.mark.parametrize("runtimes", [("python", "cpp"), ("cpp", "python")], ids="-".join)
@gpu
def test_the_graphs_of_one_engine_leave_the_constants_of_another_intact(runtimes):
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


@every_runtime
def test_an_int_input(runtime):
    engine = shared(Split, runtime)[1].engines[1]
    is_tensor = [spec.dtype is not None for spec in engine._table.inputs]
    assert sorted(is_tensor) == [False, True]

    def call(row, count):
        return engine(*[row if tensor else count for tensor in is_tensor])

    for count in [5] * CALLS + [9] * CALLS + [5, 9]:
        row = rows(1, runtime)[0]
        assert torch.equal(call(row, count), row.expand(count, 8) * 2), count
    with pytest.raises(ProfileError, match="is 33, which fits no profile"):
        call(row, 33)
    with pytest.raises(TrtCompileError, match="must be an int, not float"):
        call(row, 5.0)


@every_runtime
def test_an_int_that_may_be_negative_or_zero(runtime):
    class Scale(nn.Module):
        def forward(self, x, n):
            return x * n + n

    x, n = rows(2, runtime), InputSpec("n", None, ((Range(-5, 3, 2**20),),))
    fast = trtcompile.compile(Scale(), [x, n], runtime=runtime, require_full_compilation=True)
    for value in (-5, 0, 7, 2**20) * CALLS:
        assert torch.equal(fast(x, value), x * value + value), value


def with_shape_tensor(engine):
    """A plan with the same bindings as Split's second engine, whose int is a shape tensor."""
    (row, count), builder = engine._table.inputs, trt.Builder(LOGGER)
    net = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    vector = net.add_shuffle(net.add_input(row.name, trt.float32, (8,)))
    length = net.add_shuffle(net.add_input(count.name, trt.int64, ()))
    vector.reshape_dims, length.reshape_dims = (1, 8), (1,)
    width = net.add_constant((1,), eight := torch.tensor([8]).numpy())
    shape = net.add_concatenation([length.get_output(0), width.get_output(0)])
    repeated = net.add_slice(vector.get_output(0), (0, 0), (1, *eight), (0, 1))
    repeated.set_input(2, shape.get_output(0))
    output = net.add_elementwise(*[repeated.get_output(0)] * 2, trt.ElementWiseOperation.SUM)
    output.get_output(0).name = engine._spec.outputs[0].name
    net.mark_output(output.get_output(0))
    config = builder.create_builder_config()
    for (sizes,) in count.ranges:
        profile = builder.create_optimization_profile()
        profile.set_shape_input(count.name, *([size] for size in sizes))
        config.add_optimization_profile(profile)
    return bytes(builder.build_serialized_network(net, config))


@gpu_runtimes
def test_a_plan_with_a_shape_tensor_input_runs_but_is_never_captured(runtime):
    model, fast = build(Split, runtime)
    engine = fast.engines[1]
    engine.plan = with_shape_tensor(engine)
    for count in (5, 9, 2, 5):
        repeat(model, fast, count, runtime)
    row = rows(1, runtime)[0]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        row + 1
        with pytest.raises(TensorRTError, match="its plan takes a shape tensor"):
            engine(row, 5)
    assert torch.equal(engine(row, 5), row.expand(5, 8) * 2)


@every_runtime
@models
def test_empty_tensors(runtime, kind):
    repeat(*shared(kind, runtime), 0, runtime)


class Subclass(torch.Tensor):
    pass


AWKWARD = {
    "transposed": lambda x: x.t().contiguous().t(),
    "strided": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded": lambda x: x[:1].expand(4, 8),
    "misaligned": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(4, 8),
    "negated": lambda x: x._neg_view(),
    "parameter": lambda x: nn.Parameter(x),
    "subclass": lambda x: x.as_subclass(Subclass),
}


@every_runtime
@models
@pytest.mark.parametrize("case", AWKWARD)
@torch.no_grad()
def test_awkward_tensors(runtime, kind, case):
    model, fast = shared(kind, runtime)
    for call in range(CALLS):
        x = AWKWARD[case](rows(4, runtime))
        assert torch.equal(fast(x), model(x)), f"call {call}"


@every_runtime
@models
def test_inputs_and_earlier_outputs_stay_intact(runtime, kind):
    model, fast = shared(kind, runtime)
    inputs = [rows(count, runtime) for count in (4, 16) * (CALLS + 1)]
    originals = [x.clone() for x in inputs]
    outputs = [fast(x) for x in inputs]
    for call, (x, original, output) in enumerate(zip(inputs, originals, outputs, strict=True)):
        assert torch.equal(x, original) and torch.equal(output, model(x)), f"call {call}"


@every_runtime
def test_state_is_updated_in_place(runtime):
    model = Cache().to(device_of(runtime))

    def step(index):
        x = rows(2, runtime).view(1, 2, 1, 8)
        return x, torch.tensor([index % 8], device=x.device)

    fast = trtcompile.compile(copy.deepcopy(model), step(0), runtime=runtime, min_block_size=1)
    assert fast.engines
    for index in range(10):
        arguments = step(index)
        assert torch.equal(fast(*arguments), model(*arguments)), f"step {index}"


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


@functools.cache  # it is never destroyed, since torch's allocator remembers streams
def green_stream():
    from cuda.bindings import driver

    def call(function, *arguments):
        status, value, *_ = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS, f"{function.__name__}: {status!r}"
        return value

    device = call(driver.cuDeviceGet, torch.cuda.current_device())
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    every_sm = call(driver.cuDeviceGetDevResource, device, kind)
    groups = call(driver.cuDevSmResourceSplitByCount, 1, every_sm, 0, 16)
    description = call(driver.cuDevResourceGenerateDesc, groups[:1], 1)
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = call(driver.cuGreenCtxCreate, description, device, flags)
    flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    return torch.cuda.ExternalStream(int(call(driver.cuGreenCtxStreamCreate, context, flags, 0)))


@gpu_runtimes
@models
@pytest.mark.parametrize("new_stream", [torch.cuda.Stream, green_stream], ids=["side", "green"])
def test_work_is_ordered_on_the_current_stream(runtime, kind, new_stream):
    model, fast = shared(kind, runtime)
    streams = [new_stream(), torch.cuda.default_stream()]
    inputs = [rows(16, runtime) for _ in range(2 * CALLS)]
    torch.cuda.synchronize()
    outputs = []
    for call, x in enumerate(inputs):
        with torch.cuda.stream(streams[call % 2]):
            late = torch.zeros_like(x)
            torch.cuda._sleep(2_000_000)  # work on any other stream would read the zeros
            outputs.append(fast(late.copy_(x)).clone())
    for stream in streams:
        stream.synchronize()
    for call, (x, output) in enumerate(zip(inputs, outputs, strict=True)):
        assert torch.equal(output, model(x)), f"call {call}"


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


@every_runtime
@models
def test_threads_on_different_profiles(runtime, kind):
    model, fast = shared(kind, runtime)
    start = threading.Barrier(8)

    def work(index):
        profile = index % 2
        stream = torch.cuda.Stream() if runtime != "reference" and index >= 2 else None
        start.wait(60)
        with torch.cuda.stream(stream), optimization_profile(fast, profile):
            for call in range(5 * CALLS):
                count = 16 if profile and call % 2 else 4
                check(model, fast, rows(count, runtime), f"thread {index} call {call}")
                assert active(fast) == profile

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@gpu
def test_one_plan_gives_the_same_bits_and_messages_on_both():
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8))
    model, inputs = model.cuda().half(), [Input(profiles=PROFILES, dtype=torch.half)]
    python, cpp = (
        trtcompile.compile(model, inputs, runtime=runtime, min_block_size=1).engines[0]
        for runtime in ("python", "cpp")
    )

    def message(engine, x):
        with pytest.raises(TrtCompileError) as raised:
            engine(x)
        return raised.type, str(raised.value)

    plan, x = python.plan, torch.zeros(33, 8, dtype=torch.half, device="cuda")
    python.plan = cpp.plan = b"not a plan" * 100
    assert message(python, x[:4]) == message(cpp, x[:4])
    python.plan = cpp.plan = plan
    assert message(python, x) == message(cpp, x)
    for call, count in enumerate((4, 16) * CALLS):
        x = torch.randn(count, 8, dtype=torch.half, device="cuda")
        assert torch.equal(python(x), cpp(x)), f"call {call}"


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
    command = [sys.executable, "-c", ENDING, __file__, runtime]
    child = subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0 and "survived" in child.stdout, child.stdout + child.stderr
    assert "Exception ignored" not in child.stderr and "leaked" not in child.stderr, child.stderr
