"""A model is right at every size at which eager runs, whatever tracing assumed."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    Function,
    assert_close,
    assert_matches,
    check,
    compile_model,
    on_device,
    ranged,
)
from torch import nn
from torch.export import Dim

from trtcompile import Input, ProfileError
from trtcompile.frontend.probing import Prober
from trtcompile.trials.indices import BadIndex, CheckedIndices

ROWS = ranged((1, 4), ((2, 4, 16), 4))


def rows(*counts):
    return [(torch.randn(count, 4),) for count in counts]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * 1.001 if x.shape[0] == 1 else x + 0,
        lambda x: x.exp() if x.shape[0] > 1 else x.exp().half(),
        lambda x: (x.add_(1) if x.shape[0] == 1 else x).sum() * 0,
        lambda x: F.pad(x * 2 if x.shape[0] == 1 else x * 3, (0, 1), value=-1e9),
        lambda x: F.pad(x * 2 if x.shape[0] == 1 else x * 3, (0, 99), value=-1e4) + x[:, :1],
    ],
    ids=["values", "dtype", "mutation", "one masked value", "mostly masked values"],
)
def test_a_branch_on_size_one_gets_a_trace_of_its_own(model):
    fast = check(model, *rows(1, 3), inputs=[ROWS], engines=2)
    assert "Traced again for args_0.shape[0] == 1" in str(fast.report)


def test_branches_return_the_same_structure():
    with pytest.raises(ProfileError, match=r"another structure.*shape\[0\] == 1"):
        compile_model(lambda x: (x + 1, x + 2) if x.shape[0] == 1 else (x + 1,), [ROWS])


def test_other_rounding_at_size_one_is_no_branch_even_in_a_wider_result():
    def model(x):
        y = x.half()
        return (y * 0.7 * 0.9 if x.shape[0] == 1 else y * 0.63).float()

    fast = compile_model(model, [ranged((1, 64), ((2, 4, 16), 64))])
    x = on_device(torch.randn(1, 64))
    assert_close(fast(x).half(), model(x).half())


def test_a_branch_on_size_zero():
    def model(x):
        return x.sum() + (1 if x.shape[0] == 0 else 0)

    calls = [(torch.randn(n),) for n in (0, 1, 3)]
    check(model, *calls, inputs=[ranged(((0, 2, 4),))], engines=None, fallbacks=None)


def test_a_branch_that_needs_another_axis_to_be_large():
    def model(ids):
        return ids * 2 if ids.shape[0] == 1 and ids.shape[1] > 6 else ids + 1

    calls = [(torch.randint(2, 9, shape),) for shape in ((1, 6), (1, 7), (1, 8), (2, 8))]
    check(model, *calls, inputs=[ranged(((1, 2, 4), (2, 3, 8)), dtype=torch.int64)], engines=3)


def test_a_branch_on_one_of_several_alike_axes():
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=bool(q.shape[2] > 1))

    calls = [[torch.randn(1, 2, n, 16) for n in (q, k, k)] for q, k in ((1, 1), (1, 5), (3, 3))]
    check(model, *calls, inputs=[ranged((1, 2, (1, 4, 8), 16))] * 3, engines=2)


def test_a_size_at_which_the_model_fails_is_refused_at_the_call():
    fast = check(lambda x: x.amax(0), *rows(1, 4), inputs=[ranged(((0, 2, 4), 4))])
    with pytest.raises(ProfileError, match=r"needs args_0.shape\[0\] != 0.*the model fails"):
        fast(*on_device(rows(0)[0]))
    with pytest.raises(ProfileError, match=r"profile 1 allows .* = 0 .*the model fails"):
        compile_model(lambda x: x.amax(0), [ranged(((1, 2, 4),), (0,))])


class Counter(nn.Module):
    def __init__(self, step_at_one):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.step_at_one, self.calls = step_at_one, 0

    def forward(self, x):
        self.calls += 1
        self.total += self.step_at_one if x.shape[0] == 1 else 1
        return x * 2


@pytest.mark.filterwarnings("ignore:The model's forward changes")
def test_state_is_compared_but_not_changed():
    check(Counter(5), *rows(1, 3, 1), inputs=[ROWS], engines=2)
    model = Counter(1)
    fast = compile_model(model, [ROWS])
    assert (model.total.item(), model.calls) == (0, 0)
    assert_matches(fast, model, *rows(1, 3))
    assert model.total.item() == 0


@pytest.mark.parametrize(
    "thin", [lambda x: x[:2], lambda x: x.squeeze(0)], ids=["slice", "squeeze"]
)
def test_an_op_whose_shape_is_otherwise_at_size_one_runs_in_pytorch(thin):
    fast = check(lambda x: thin(x.sin()).cos(), *rows(1, 2, 9), inputs=[ROWS], fallbacks=2)
    assert "a size is not as traced when args_0.shape[0] = 1" in str(fast.report)


def test_a_buffer_that_one_branch_writes_is_current_in_the_other():
    class Memo(Counter):
        def forward(self, x):
            return x * (self.total.add_(1) if x.shape[0] > 8 else self.total + 2)

    check(Memo(1), *rows(3, 9, 3), inputs=[ROWS], engines=2)


@pytest.mark.parametrize(
    ("model", "engines"),
    [
        (lambda x: x * 2 if x.shape[0] > 8 else x * 3, 2),
        (lambda x: x * 2 if x.shape[0] != 11 else x * 3, 2),
        (lambda x: x * 2 if x.shape[0] % 3 else x * 3 if x.shape[0] < 9 else x * 4, 3),
    ],
)
def test_a_branch_inside_a_profile_splits_it(model, engines):
    fast = check(model, *rows(*range(2, 17)), inputs=[ranged(((2, 4, 16), 4))], engines=engines)
    assert "test_assumptions.py:" in str(fast.report)


def test_a_branch_on_equal_sizes():
    def model(a, b):
        return a + b if a.shape[0] == b.shape[0] else a * b.sum(0)

    calls = [(torch.randn(m, 4), torch.randn(n, 4)) for m, n in ((2, 2), (2, 5), (6, 3), (6, 6))]
    check(model, *calls, inputs=[ranged(((2, 4, 6), 4))] * 2, engines=2)


def test_a_trace_at_equal_sizes_does_not_tie_them():
    def model(a, b):
        canvas = a.new_zeros(max(a.shape[0], b.shape[0]), 4)
        canvas[: a.shape[0]] = a
        canvas[: b.shape[0]] += b
        return canvas.sin()

    calls = [(torch.randn(m, 4), torch.randn(n, 4)) for m, n in ((7, 2), (2, 9), (4, 4))]
    check(model, *calls, inputs=[ranged(((2, n, 9), 4)) for n in (5, 3)], engines=None)


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (lambda a, b: a * b if b.shape[0] == 1 else a.reshape(-1, 8) * b.sum(), [(3, 1), (2, 3)]),
        (lambda a, b: a + b if a.shape[0] < b.shape[0] else a * b.sum(), [(1, 3), (3, 2)]),
    ],
    ids=["a condition", "one size"],
)
def test_what_one_branch_needs_does_not_bind_the_other(model, sizes):
    calls = [(torch.randn(m, 4), torch.randn(n, 4)) for m, n in sizes]
    check(model, *calls, inputs=[ranged(((1, 2, 4), 4))] * 2, engines=None)


def test_a_size_that_fixes_a_loop_is_traced_for_each_value():
    def model(x):
        return sum(x[i] * i for i in range(x.shape[0]))

    check(model, *rows(1, 2, 5), inputs=[ranged(((1, 2, 2), 4), (5, 4))], engines=3)
    with pytest.raises(ProfileError, match=r"more than 8 further traces.*args_0.shape\[0\] == "):
        compile_model(model, [ranged(((2, 4, 99), 4))])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x + torch.ones(8, 4, device=x.device)[: x.shape[0]], "<= 8"),
        (lambda x: (x * 2).reshape(-1, 8), "the model fails"),
        (lambda x: (x * 2 if x.shape[0] > 4 else x * 3).reshape(-1, 8), "the model fails"),
    ],
)
def test_sizes_at_which_eager_fails_are_checked_at_the_call(model, message):
    fast = check(model, *rows(2, 8), inputs=[ranged(((2, 4, 15), 4))], engines=None, verify=True)
    with pytest.raises(ProfileError, match=rf"has shape \(9, 4\), but the model needs .*{message}"):
        fast(*on_device(rows(9)[0]))


def test_one_input_may_need_to_be_no_longer_than_another():
    inputs = [ranged(((2, 4, 8), 5)), ranged(((1, 3, 6), 1), dtype=torch.int64)]
    calls = [(torch.randn(m, 5), torch.randint(5, (n, 1))) for m, n in ((2, 1), (6, 6), (8, 2))]
    fast = check(lambda x, i: x.gather(1, i), *calls, inputs=inputs)
    with pytest.raises(ProfileError, match="the model needs"):
        fast(*on_device((calls[0][0], calls[1][1])))


def test_a_unet_gets_a_range_of_resolutions():
    def model(x):
        half = F.max_pool2d(x, 3, 2, 1)
        low = torch.cat([F.interpolate(F.max_pool2d(half, 3, 2, 1), scale_factor=2.0), half], 1)
        return torch.cat([F.interpolate(low, scale_factor=2.0), x], 1)

    calls = [(torch.randn(1, 2, h, w),) for h, w in ((8, 8), (12, 28), (32, 32))]
    fast = check(model, *calls, inputs=[ranged((1, 2, (7, 16, 33), (8, 16, 32)))])
    with pytest.raises(ProfileError, match="the model needs"):
        fast(torch.randn(1, 2, 10, 8, device=DEVICE))


def test_a_declared_step_spares_the_other_branch():
    def model(x):
        return x * 2 if x.shape[0] % 3 else x * 3

    shapes = {"min_shape": (3, 4), "opt_shape": (6, 4), "max_shape": (21, 4)}
    fast = check(model, *rows(3, 15), inputs=[Input(**shapes, multiple_of={-2: 3})], verify=True)
    assert {check.call.shapes[0][0] for check in fast.engines[0].artifact.checks} == {3, 6}
    with pytest.raises(ProfileError, match="a multiple of 3, as declared"):
        fast(*on_device(rows(4)[0]))


def test_shared_dims_tie_axes_that_the_model_does_not():
    def declared(high=8, **more):
        shapes = {"min_shape": (1, 4), "opt_shape": (2, 4), "max_shape": (high, 4)}
        return Input(**shapes, shared_dims={0: "rows"}, **more)

    def model(*xs):
        return [x * 2 for x in xs]

    calls = [(x, x + 1, x + 2) for (x,) in rows(1, 3, 8)]
    fast = check(model, *calls, inputs=[declared(buckets={0: [2, 8]})] * 3)
    assert len(fast.artifact.variants[0].prepared) == 2
    with pytest.raises(ProfileError, match=r"needs args_2.shape\[0\] == args_0.shape\[0\]"):
        fast(*on_device((*calls[0][:2], calls[1][2])))
    with pytest.raises(ProfileError, match="shared_dims labels both"):
        compile_model(model, [declared(), declared(9)])


def test_the_model_is_run_no_more_often_for_more_inputs(monkeypatch):
    runs, probe = [], Prober.probe
    monkeypatch.setattr(Prober, "probe", lambda *args: runs.append(1) or probe(*args))
    for count in (2, 20):
        runs.clear()
        compile_model(lambda *xs: [x * 2 for x in xs], [ROWS] * count)
        assert 0 < len(runs) <= 2


def test_questions_that_torch_asks_of_sizes_exclude_nothing():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(2, 2, 3, 2, 1))
    calls = [(torch.randn(1, 1, h, w),) for h, w in [(4, 5), (16, 16), (18, 31), (32, 4)]]
    check(model, *calls, inputs=[ranged((1, 1, (4, 16, 32), (4, 16, 32)))])


def test_tied_axes_are_checked_on_each_call():
    wide = ranged(((1, 4, 8), 4))
    fast = check(torch.add, (torch.randn(3, 4), torch.randn(3, 4)), inputs=[wide, wide])
    with pytest.raises(ProfileError, match=r"needs args_1.shape\[0\] == args_0.shape\[0\]"):
        fast(*on_device((torch.randn(3, 4), torch.randn(1, 4))))


def export(function, size, dim):
    example = (torch.randn(size, 4, device=DEVICE),)
    return torch.export.export(Function(function), example, dynamic_shapes=[({0: dim},)])


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_programs_own_guards_are_checked_on_each_call(reloaded, tmp_path):
    def model(x):
        return x * 2 if x.shape[0] % 3 else x * 3

    program = export(model, 4, Dim.AUTO(max=9))
    if reloaded:
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    fast = compile_model(program)
    assert_matches(fast, model, *rows(2, 8))
    with pytest.raises(ProfileError, match="the model needs"):
        fast(*on_device(rows(6)[0]))


def test_a_derived_dimension_takes_only_its_own_form():
    def model(x):
        return F.relu(x[1:].reshape(-1, 8))

    fast = compile_model(export(model, 7, 2 * Dim("pairs", min=2, max=6) + 1))
    assert_matches(fast, model, *rows(5, 13))
    with pytest.raises(ProfileError, match=r"has shape \(8, 4\), but the model needs"):
        fast(*on_device(rows(8)[0]))


@pytest.mark.parametrize(
    ("dim", "inputs", "message"),
    [
        (Dim("n"), None, "axis 0 has no upper bound"),
        (Dim("n", min=1, max=8), [ROWS], "<= 8 .*exported with"),
        (Dim.AUTO, [ROWS], ">= 2 .*exported with"),
        (None, [ROWS], "fixes it at 4"),
        (None, [ranged((4, 4), dtype=torch.int32)], "exported as a torch.float32 tensor of rank 2"),
    ],
)
def test_profiles_must_lie_within_the_programs_ranges(dim, inputs, message):
    with pytest.raises(ProfileError, match=message):
        compile_model(export(torch.sin, 4, dim), inputs)


@pytest.mark.parametrize(
    "model",
    [lambda x: x[1:] * 2, lambda x: x[:, ::2].sin(), lambda x: x.reshape(x.shape[::-1]) + 1],
    ids=["shift", "step", "equal axes"],
)
def test_what_holds_only_at_the_optimum_is_not_assumed(model):
    calls = [(torch.randn(shape),) for shape in ((1, 1), (2, 2), (3, 5), (5, 2))]
    check(model, *calls, inputs=[ranged(((1, 2, 5), (1, 2, 5)))])


def test_a_recurrent_layer_takes_any_sequence_length():
    model = nn.Sequential(nn.Tanh(), nn.GRU(4, 3)).eval()
    packed = nn.utils.parameters_to_vector(model.parameters()).detach()  # as cuDNN has them
    nn.utils.vector_to_parameters(packed, model.parameters())
    check(model, *rows(1, 3, 16), inputs=[ROWS])


@pytest.mark.parametrize("pivots", [[0, 0, 0], [1, 2, 4], [1, 2, 3, 3]])
def test_made_up_pivots_never_reach_a_kernel_that_trusts_them(pivots):
    with pytest.raises(BadIndex), CheckedIndices():
        torch.lu_unpack(torch.eye(3), torch.tensor(pivots, dtype=torch.int32))


def test_a_size_of_1_is_served_where_the_model_needs_another_size_to_follow_it():
    def unpacked(factors, pivots):
        # Cloning makes the trace record a guard on strides, which fails at a width of 1.
        return [x.clone() + 1 for x in torch.lu_unpack(factors, pivots)]

    size = (1, 3, 3)
    inputs = [ranged((size, 7, size)), ranged((size, size), dtype=torch.int32)]
    calls = [tuple(torch.linalg.lu_factor(torch.randn(n, 7, n))) for n in (3, 1)]
    check(unpacked, *calls, inputs=inputs, engines=None, fallbacks=None)


@pytest.mark.parametrize("offsets", [[-1, 2], [2, 1], [0, 4], [[0, 1]]], ids=str)
def test_made_up_offsets_never_reach_a_kernel_that_trusts_them(offsets):
    with CheckedIndices():
        assert torch.segment_reduce(torch.ones(3), "sum", offsets=torch.tensor([0, 3])) == 3
        with pytest.raises(BadIndex):
            torch.segment_reduce(torch.ones(3), "sum", offsets=torch.tensor(offsets))


def test_a_branch_on_the_length_of_a_mask_costs_no_copy_of_the_weights():
    def masked(x, mask):
        if mask.shape[0] < x.shape[0]:
            mask = torch.nn.functional.pad(mask, (0, x.shape[0] - mask.shape[0]))
        return x * mask[torch.arange(x.shape[0], device=x.device)]

    alike, longer = ranged(((2, 4, 8),)), ranged(((2, 4, 9),))
    even, uneven = (torch.randn(5), torch.randn(5)), (torch.randn(5), torch.randn(3))
    fast = check(masked, even, inputs=[alike, alike])
    with pytest.raises(ProfileError, match="declared alike"):
        fast(*on_device(uneven))
    check(masked, even, uneven, inputs=[alike, longer], engines=2)
