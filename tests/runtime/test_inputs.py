"""Every runtime takes the same inputs, and refuses the same with the same words."""

import copy

import pytest
import torch
from contract import (
    CALLS,
    PROFILES,
    Cache,
    Dense,
    Split,
    build,
    check,
    device_of,
    every_runtime,
    gpu,
    gpu_runtimes,
    models,
    repeat,
    rows,
    shared,
)
from torch import nn

import trtcompile
from trtcompile import Input, ProfileError, TrtCompileError
from trtcompile.errors import TensorRTError
from trtcompile.profiles.input import Range
from trtcompile.profiles.table import InputSpec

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
def test_an_int_input(runtime):
    engine = shared(Split, runtime)[1].engines[1]
    is_tensor = [spec.dtype is not None for spec in engine.profile_table.inputs]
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
