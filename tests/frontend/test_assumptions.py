"""A model is refused or right at every size in its profiles, whatever tracing assumed."""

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

from trtcompile import ProfileError
from trtcompile.trials.indices import BadIndex, CheckedIndices

ROWS = ranged((1, 4), ((2, 4, 16), 4))


def rows(*counts):
    return [(torch.randn(count, 4),) for count in counts]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * 1.001 if x.shape[0] == 1 else x + 0,
        lambda x: x.exp() if x.shape[0] > 1 else x.exp().double(),
        lambda x: (x + 1, x + 2) if x.shape[0] == 1 else (x + 1,),
        lambda x: (x.add_(1) if x.shape[0] == 1 else x).sum() * 0,
        lambda x: F.pad(x * 2 if x.shape[0] == 1 else x * 3, (0, 1), value=-1e9),
        lambda x: F.pad(x * 2 if x.shape[0] == 1 else x * 3, (0, 99), value=-1e4) + x[:, :1],
    ],
    ids=["values", "dtype", "outputs", "mutation", "one masked value", "mostly masked values"],
)
def test_a_branch_on_size_one_is_refused(model):
    with pytest.raises(ProfileError, match=r"profile 0 allows args_0.shape\[0\] = 1.*branch"):
        compile_model(model, [ROWS])


def test_other_rounding_at_size_one_is_no_branch_even_in_a_wider_result():
    def model(x):
        y = x.half()
        return (y * 0.7 * 0.9 if x.shape[0] == 1 else y * 0.63).float()

    fast = compile_model(model, [ranged((1, 64), ((2, 4, 16), 64))])
    x = on_device(torch.randn(1, 64))
    assert_close(fast(x).half(), model(x).half())


def test_a_branch_on_size_zero_is_refused():
    with pytest.raises(ProfileError, match=r"= 0 .*another branch"):
        compile_model(lambda x: x.sum() + (1 if x.shape[0] == 0 else 0), [ranged(((0, 2, 4),))])


def test_a_branch_that_needs_another_axis_to_be_large_is_refused():
    def model(ids):
        return ids * 2 if ids.shape[0] == 1 and ids.shape[1] > 6 else ids + 0

    with pytest.raises(ProfileError, match=r"\(1, 8\)"):
        compile_model(model, [ranged(((1, 2, 4), (2, 3, 8)), dtype=torch.int64)])


def test_a_branch_on_one_of_several_alike_axes_is_refused():
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=bool(q.shape[2] > 1))

    with pytest.raises(ProfileError, match=r"args_0.shape\[2\] = 1, args_1.shape\[2\] = 4"):
        compile_model(model, [ranged((1, 2, (1, 4, 8), 16))] * 3)


def test_a_size_at_which_the_model_fails_is_refused():
    with pytest.raises(ProfileError, match=r"= 0 .*the model fails"):
        compile_model(lambda x: x.amax(0), [ranged(((0, 2, 4),))])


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
    with pytest.raises(ProfileError, match="another branch"):
        compile_model(Counter(5), [ROWS])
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


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x * 2 if x.shape[0] > 8 else x * 3, r"= 9 .*<= 8 \(from .*assumptions.py:\d+"),
        (lambda x: x * 2 if x.shape[0] != 11 else x * 3, "= 11 "),
        (lambda x: x + torch.ones(8, 4, device=x.device)[: x.shape[0]], "<= 8"),
        (lambda x: (x * 2).reshape(-1, 8), "= 3 "),
    ],
)
def test_a_guard_that_excludes_part_of_a_profile_is_an_error(model, message):
    with pytest.raises(ProfileError, match=message):
        compile_model(model, [ranged(((2, 4, 16), 4))])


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
    check(model, *rows(1, 3, 16), inputs=[ROWS], engines=2, fallbacks=1)


@pytest.mark.parametrize("pivots", [[0, 0, 0], [1, 2, 4], [1, 2, 3, 3]])
def test_made_up_pivots_never_reach_a_kernel_that_trusts_them(pivots):
    with pytest.raises(BadIndex), CheckedIndices():
        torch.lu_unpack(torch.eye(3), torch.tensor(pivots, dtype=torch.int32))
