"""The compiled module is called like the original, and keeps eager's semantics at its boundary."""

import collections
import copy
import io
import warnings

import pytest
import torch
from harness import DEVICE, Function, assert_close, assert_matches, check, compile_model, on_device
from torch import nn
from torch.export.passes import move_to_device_pass

import trtcompile
from trtcompile import Input, TrtCompileError, TrtCompileWarning

Pair = collections.namedtuple("Pair", "low high")


def randn(*shape):
    return on_device(torch.randn(shape))


class Nested(nn.Module):
    def forward(self, x, extra, scale=2, *, bias=None, mode="sum"):
        y = x * scale + extra["a"] - extra["b"][0] + (0 if bias is None else bias)
        return {"pair": Pair(y.neg(), y), "rows": x.shape[0], "mode": mode, "none": None}


@pytest.fixture(scope="module")
def nested():
    extra = {"a": Input((3,)), "b": [Input((3,)), 7]}
    return compile_model(
        Nested(), [Input((2, 3)), extra], kwarg_inputs={"bias": Input((3,)), "scale": 2}
    )


def test_arguments_bind_as_in_the_original(nested):
    x, bias, extra = randn(2, 3), randn(3), {"b": [randn(3), 7], "a": randn(3)}
    expected = Nested()(x, extra, bias=bias)
    assert_close(nested(x, extra, bias=bias), expected)
    assert_close(nested(x, extra, 2, bias=bias, mode="sum"), expected)
    assert_close(nested(bias=bias, extra=extra, x=x), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 3}, "constant 2 for 'scale', but got 3"),
        ({"scale": 2.0}, "but got 2.0"),
        ({"mode": "max"}, "got 'mode' as well"),
        ({"bias": None}, "'bias' must be a dense tensor, not NoneType"),
        ({"extra": {"a": 1}}, "'extra' is not nested as"),
        ({"x": ...}, "did not get 'x'"),
    ],
)
def test_a_call_that_differs_from_the_compiled_one_is_refused(nested, change, message):
    call = {"x": randn(2, 3), "extra": {"a": randn(3), "b": [randn(3), 7]}, "bias": randn(3)}
    with pytest.raises(TrtCompileError, match=message):
        nested(**{key: value for key, value in (call | change).items() if value is not ...})
    assert_close(nested(**call), Nested()(**call))


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        ("model.pt", [], {}, "not a str"),
        (nn.ReLU, [], {}, "the class ReLU"),
        (nn.ReLU(), [(2, 4)], {}, r"write Input\(\(2, 4\)\)"),
        (nn.ReLU(), [range(0, 9, 2)], {}, "a range of step 1"),
        (nn.ReLU(), None, {}, "missing a required argument: 'input'"),
        (nn.ReLU(), [object()], {}, "'input' is a object"),
        (nn.ReLU(), {"input": 1}, {}, "inputs must be a list"),
        (nn.Linear(2, 2), [Input((3,))], {}, r"could not trace Linear for input \(3,\)"),
        (nn.Linear(2, 2, device="meta"), [Input((2,))], {}, "not on meta"),
        (nn.ReLU(), [Input((3,))], {"min_blok_size": 1}, "Did you mean 'min_block_size'"),
        (nn.ReLU(), [Input((3,))], {"min_block_size": 0}, "at least 1, not 0"),
        (nn.ReLU(), [Input((3,))], {"cuda_graphs": "no"}, "must be bool"),
        (nn.ReLU(), [Input((3,))], {"runtime": "c++"}, "'auto' or 'cpp'"),
        (nn.ReLU(), [Input((3,))], {"precision": torch.int8}, "torch.bfloat16"),
        (nn.ReLU(), [Input((3,))], {"torch_executed_ops": ["aten.rleu"]}, "not an operator"),
        (nn.Linear(2, 2), [Input((2,))], {"runtime": "python"}, "needs a GPU"),
    ],
)
def test_bad_arguments_to_compile_are_named(model, inputs, options, message):
    with pytest.raises(TrtCompileError, match=message):
        trtcompile.compile(model, inputs, **options)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(3)], ids=str)
def test_training_mode_gets_a_warning_where_it_matters(layer):
    model = nn.Sequential(nn.Linear(3, 3), layer)
    with pytest.warns(TrtCompileWarning, match="training mode") as caught:
        fast = compile_model(model, [Input((4, 3))], engines=None, fallbacks=None)
    assert caught.pop(TrtCompileWarning).filename.endswith("harness.py")  # the caller of compile
    x, results = randn(4, 3), []
    for module in (fast, model):
        torch.manual_seed(1)
        results.append([module(x).detach(), *module.buffers()])
    assert_close(*results)
    with warnings.catch_warnings():
        warnings.simplefilter("error", TrtCompileWarning)
        compile_model(model.eval(), [Input((4, 3))])
        compile_model(model[0].train(), [Input((4, 3))])


def test_the_result_is_independent_of_the_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.PReLU())
    before = copy.deepcopy(model)
    fast = compile_model(model, [Input((3,))], fallbacks=1, torch_executed_ops=["aten.prelu"])
    assert_close(model.state_dict(), before.to(DEVICE).state_dict())
    for weight in model.parameters():
        weight.data.zero_()
    assert_matches(fast, before, (torch.randn(3),))
    assert_matches(copy.deepcopy(fast), before, (torch.randn(3),))
    assert [tuple(x.shape) for x in fast.artifact.program.code.buffers()] == [
        (1,)
    ]  # no engine's weights


def test_outputs_alias_what_they_alias_in_eager():
    def model(x):
        y = x.sin()
        return x, x.t()[0], x.clone(), y, y, y[1:], y.clone(), torch.ones(2, device=x.device)

    fast, x = check(model, (torch.randn(3, 3),)), randn(3, 3)
    for _ in range(4):
        outputs = fast(x)
        storages = [value.untyped_storage().data_ptr() for value in (x, *outputs)]
        assert [storages.index(storage) for storage in storages] == [0, 0, 0, 3, 4, 4, 4, 7, 8]
        assert outputs[-1].add_(1).tolist() == [2, 2]


@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: x.mul_(2).add_(y),
        lambda x, y: (x[0].add_(y[1]), x.sum())[1],
        lambda x, y: (old := x.clone(), x.copy_(y), y.copy_(old), old * 2)[-1],
        lambda x, y: (z := x + 1, row := z[0], z.mul_(y), row * 2)[-1],
        lambda x, y: (z := x + 1, same := z.float(), z.mul_(y), same * 2)[-1],
        lambda x, y: x.half().add_(y) + x.clone().ge_(y),
        lambda x, y: (z := x + y, torch.einsum("ii->i", z[:, :2]).add_(1), z * 2)[-1],
    ],
    ids=["chain", "view", "swap", "older view", "no-op cast", "cast to the target", "einsum"],
)
def test_mutation(model):
    check(model, (torch.randn(2, 3), torch.randn(2, 3)))


class Stateful(nn.Module):
    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.step(self, x)


@pytest.mark.parametrize("part", [slice(None), slice(1, None)], ids=["whole", "through a view"])
def test_a_written_buffer_may_share_storage_but_not_elements(part):
    def step(self, x):
        (self.a if part.start is None else self.a[part]).add_(x[part])
        return self.a + self.b

    memory = randn(6)
    check(Stateful(step, a=memory[:3], b=memory[3:]), (torch.randn(3),), (torch.randn(3),))
    with pytest.raises(TrtCompileError, match="shares memory"):
        compile_model(Stateful(step, a=memory[:3], b=memory[2:5]), [Input((3,))])


@pytest.mark.parametrize("wrap", [lambda x: x, nn.Sequential], ids=["root", "submodule"])
def test_assigning_to_a_buffer_leaves_its_old_tensor_alone(wrap):
    def step(self, x):
        old, self.total = self.total, self.total + x
        return old, old[1:]

    check(wrap(Stateful(step, total=torch.randn(3))), (torch.randn(3),), (torch.randn(3),))


def test_a_buffer_cannot_change_shape():
    model = Stateful(lambda self, x: setattr(self, "last", x.sum()), last=torch.zeros(3))
    with pytest.raises(TrtCompileError, match=r"buffer 'last', torch.float32 \(3,\), by"):
        compile_model(model, [Input((3,))])


def test_a_python_counter_gets_a_warning():
    def step(self, x):
        self.calls += 1
        return x * self.calls

    model = Stateful(step)
    model.calls = 0
    with pytest.warns(TrtCompileWarning, match="forward changes 'calls'"):
        compile_model(model, [Input((3,))])
    assert model.calls == 0


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


def moved(program):
    program.example_inputs = None  # real tensors cannot come back from the meta device
    return move_to_device_pass(move_to_device_pass(program, "meta"), DEVICE)


@pytest.mark.parametrize("change", [reloaded, moved])
@pytest.mark.parametrize("writes", [False, True])
def test_a_program_keeps_its_aliases_when_it_has_lost_its_storages(change, writes):
    def model(x):
        z = x + torch.arange(4, device=x.device)
        row = z[0]
        if writes:
            torch.dropout(z, 0.5, train=False).add_(1)
        return x.reshape(-1), row * 2

    shapes = [({0: torch.export.Dim("rows", min=2, max=6)},)]
    program = torch.export.export(Function(model), (randn(3, 4),), dynamic_shapes=shapes)
    fast, x = compile_model(change(program)), randn(5, 4)
    assert_matches(fast, model, (torch.randn(2, 4),), (torch.randn(6, 4),))
    assert fast(x)[0].data_ptr() == x.data_ptr()


def test_a_written_input_may_not_be_passed_twice():
    fast, x = compile_model(lambda x, y: x.add_(1) * y, [Input((3,))] * 2), randn(6)
    with pytest.raises(TrtCompileError, match="'args_0', which shares memory with input 'args_1'"):
        fast(x[:3], x[2:5])
    assert_close(fast(x[:3].zero_(), x[3:]), x[3:])


def test_ints_in_and_out():
    def model(x, count):
        return x[:count] * count, count + x.shape[0]

    shapes = [(None, torch.export.Dim.DYNAMIC(min=2, max=6))]
    program = torch.export.export(Function(model), (randn(6), 3), dynamic_shapes=shapes)
    assert_matches(compile_model(program), model, *((torch.randn(6), n) for n in (2, 5, 6)))


def test_gradients_and_autocast_do_not_reach_the_fallback_ops():
    def model(x):
        return (x.sin() @ x).cos()

    fast = compile_model(
        model, [randn(4, 4)], engines=2, fallbacks=1, torch_executed_ops=["aten.matmul"]
    )
    x = randn(4, 4).requires_grad_()
    with torch.autocast(DEVICE.type):
        result = fast(x)
    assert not result.requires_grad
    assert_close(result, model(x))


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_at_compile_time_is_compiled_in(inside):
    def plain(x):
        return (x @ x).float().exp().to(torch.bfloat16), x @ x

    cast = torch.autocast(DEVICE.type, torch.bfloat16)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=not inside):
        fast = compile_model(cast(plain) if inside else plain, [Input((4, 4))])
    assert_matches(fast, cast(plain), (torch.randn(4, 4) / 2,))


def test_a_model_that_was_made_under_inference_mode():
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).to(DEVICE)
        x = torch.randn(3, 4, device=DEVICE)
        assert_close(compile_model(model, [x])(x), model(x))


def test_compiling_under_inference_mode_leaves_ordinary_buffers():
    model = nn.Sequential(nn.BatchNorm1d(3)).eval().to(DEVICE)
    model.register_forward_hook(lambda module, _, y: y + module[0].num_batches_tracked.add_(1))
    with torch.inference_mode():
        fast = compile_model(model, [Input((2, 3))])
    assert_matches(fast, model, (torch.randn(2, 3),), (torch.randn(2, 3),))
    assert list(fast.state_dict()) == ["0.num_batches_tracked"]


def test_types_cannot_change_afterwards():
    fast = compile_model(torch.sin, [Input((3,))])
    with pytest.raises(TrtCompileError, match="before compiling"):
        fast.half()
    assert_matches(fast.float().to(DEVICE), torch.sin, (torch.randn(3),))


@pytest.mark.gpu
def test_a_model_compiled_on_the_cpu_moves_to_the_gpu():
    def model(x):
        return torch.lgamma(x.exp()) * torch.rand(3, device=x.device).ceil()

    fast = trtcompile.compile(Function(model), [torch.randn(3)], min_block_size=1)
    assert (fast.report.runtime, len(fast.engines)) == ("reference", 2)
    assert fast.cuda().report.runtime != "reference"
    assert_matches(fast, model, (torch.randn(3),))


def test_ops_that_torch_traces_wrongly():
    def model(x):
        _, inverse, counts = x.unique_consecutive(True, True, dim=-1)
        groups = torch.unique(x, return_inverse=True)[1]
        return inverse * 2 + 1, counts.shape[0] * x, groups // 2, x[0].masked_select(x >= 0)

    x = torch.tensor([[1.0, 1, 2, 2, 5], [0, 0, 3, 3, 3], [4, 4, 4, 4, 4]])
    check(model, (x,), (x * 0,), engines=None, fallbacks=None)


@pytest.mark.parametrize("strict", [True, False])
def test_new_weights_are_refused_and_buffers_are_loaded(strict):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.count.add_(1)

    model = Counting(4, 4)
    model.count = nn.Buffer(torch.zeros(4))
    fast = compile_model(model, [torch.randn(2, 4)])
    for owner, prefix in ((fast, ""), (nn.Sequential(fast), "0.")):
        with pytest.raises(TrtCompileError, match=f"'{prefix}weight'.*frozen"):
            owner.load_state_dict(model.state_dict(prefix=prefix), strict=strict)
    fast.load_state_dict({"count": model.count.add_(5)}, strict=strict)
    assert_matches(fast, model, (torch.randn(2, 4),))
