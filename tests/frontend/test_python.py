"""Ordinary Python compiles: objects, functions, state in attributes, numbers and keywords."""

import copy
import dataclasses
import enum
import functools
from inspect import signature

import pytest
import torch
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

import trtcompile
from trtcompile import Input, ProfileError, TrtCompileError, TrtCompileWarning

ROWS = ranged(((1, 3, 6), 4))


def randn(*shape):
    return on_device(torch.randn(shape))


class Mode(enum.Enum):
    ADD, MULTIPLY = 1, 2


@dataclasses.dataclass(frozen=True)
class Request:
    x: torch.Tensor
    mode: Mode = Mode.ADD


@dataclasses.dataclass(slots=True)
class Reply:
    y: torch.Tensor
    shape: torch.Size
    dtype: torch.dtype


def answer(request):
    y = request.x + 2 if request.mode is Mode.ADD else request.x * 2
    return [Reply(y, y.shape, y.dtype)]


def test_dataclasses_go_in_and_out():
    fast = compile_model(answer, [Request(ROWS)], verify=True)
    (ours,), (theirs,) = fast(Request(x := randn(5, 4))), answer(Request(x))
    assert (type(ours), ours.shape, ours.dtype) == (Reply, theirs.shape, theirs.dtype)
    assert_close(ours.y, theirs.y)
    for wrong, message in ((Request(x, Mode.MULTIPLY), "Mode.ADD"), (x, "expected a Request")):
        with pytest.raises(TrtCompileError, match=message):
            fast(wrong)


def test_a_model_may_not_replace_a_part_of_an_object_that_it_is_given():
    with pytest.raises(TrtCompileError, match="replaces a part of its argument 'args_0'"):
        compile_model(lambda reply: setattr(reply, "y", reply.y + 1), [Reply(ROWS, 0, 0)])


def test_a_causal_language_model_compiles_as_it_is_loaded():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    fast = compile_model(model, [ranged((1, (1, 6, 12)), dtype=torch.int64)], fallbacks=None)
    ids = on_device(torch.randint(50, (1, 9)))
    with torch.no_grad():
        ours = fast(ids[:, :8], return_dict=True, use_cache=True, token_type_ids=None)
        name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        following = model(ids[:, 8:], **{name: ours.past_key_values})
        assert_close(torch.cat([ours.logits, following.logits], 1), model(ids).logits)
    for keyword in ({"use_cache": False}, {"return_dict": False}, {"output_attentions": True}):
        with pytest.raises(TrtCompileError, match="as well"):
            fast(ids, **keyword)


def test_a_customary_keyword_is_accepted_only_if_it_changes_nothing():
    class Model(nn.Module):
        def forward(self, x, return_dict=None, axes=(0,), scale=2, **kwargs):
            return {"y": x.sum(axes)} if return_dict else x.sum(axes) * scale

    fast, x = compile_model(Model(), [ROWS], kwarg_inputs={"use_cache": False}), randn(2, 4)
    assert_close(fast(x, output_attentions=False, axes=(0,), extra=None), Model()(x))
    for keyword in ({"return_dict": True}, {"scale": None}, {"extra": 1}, {"axes": (x,)}):
        with pytest.raises(TrtCompileError, match="as well"):
            fast(x, **keyword)


def test_any_value_will_do_for_a_parameter_that_nothing_reads():
    def negating(forward):
        @functools.wraps(forward)
        def wrapper(self, x, **kwargs):
            return forward(self, -x if kwargs.get("negate") else x, **kwargs)

        return wrapper

    class Model(nn.Module):
        @negating
        def forward(self, x, generator=None, negate=None, shift=None):
            return x.sin() + (shift if torch.is_tensor(shift) else 0)

    fast, x = compile_model(Model(), [ROWS]), randn(2, 4)
    assert_close(fast(x, generator=torch.Generator()), Model()(x))
    for keyword in ({"negate": True}, {"shift": x}):
        with pytest.raises(TrtCompileError, match="as well"):
            fast(x, **keyword)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def decode(self, z, scale=1):
        return self.linear(z) * scale


@pytest.mark.parametrize(
    "make",
    [
        lambda coder: coder.decode,
        lambda coder: lambda z: coder.decode(z).sin(),
        lambda coder: functools.partial(coder.decode, scale=3),
        lambda coder: torch.sin,
        lambda coder: nn.DataParallel(coder.linear, [DEVICE] * (DEVICE.type == "cuda")),
    ],
    ids=["method", "closure", "partial", "builtin", "DataParallel"],
)
def test_any_callable_compiles(make):
    function, x = make(Coder().to(DEVICE)), randn(5, 4)
    fast = trtcompile.compile(function, [ROWS])
    assert len(fast.engines) == 1
    assert_close(fast(x), function(x).detach())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_by_name():
    with pytest.raises(TrtCompileError, match="TorchScript"):
        trtcompile.compile(torch.jit.ScriptModule(), [ROWS])


class Keeps(nn.Module):
    def __init__(self, step, kept):
        super().__init__()
        self.step, self.kept = step, on_device(kept)

    def forward(self, x):
        return self.step(self, x)


def written(self, x):
    self.kept = self.kept.to(x)
    self.kept[1:] += x[0, 1:]
    return x * self.kept


def replaced(self, x):
    self.kept = self.kept * 0.5 + x.sum(0)
    return x * self.kept


def only_cast(self, x):
    self.kept = self.kept.to(x)
    return x * self.kept


@pytest.mark.parametrize("wrap", [lambda x: x, nn.Sequential], ids=["root", "submodule"])
@pytest.mark.parametrize("step", [written, replaced, only_cast])
def test_a_plain_attribute_keeps_state(step, wrap):
    model = wrap(Keeps(step, torch.ones(4)))
    fast, eager = compile_model(model, [ROWS]), copy.deepcopy(model)
    for rows in (2, 1, 5):
        assert_close(fast(x := randn(rows, 4)), eager(x))
    assert len(list(fast.buffers())) == (step is not only_cast)


def test_state_that_starts_as_none_gets_a_warning():
    def step(self, x):
        self.kept = x.sum(0) + (0 if self.kept is None else self.kept)
        return x * self.kept

    with pytest.warns(TrtCompileWarning, match="forward changes 'kept'"):
        compile_model(Keeps(step, None), [ROWS])


def test_vmap():
    def model(x):
        def near(i, j):
            return (j <= i).logical_and_(i - j < 2)

        steps = torch.arange(x.shape[0], device=x.device)
        return torch.vmap(torch.vmap(near, (None, 0)), (0, None))(steps, steps).float() @ x

    check(model, (torch.randn(1, 4),), (torch.randn(5, 4),), inputs=[ROWS])


def test_a_number_or_a_cpu_tensor_stands_for_a_0d_input():
    def model(x, scale, step):
        return x * scale + step

    fast = compile_model(model, [ROWS, Input(()), Input((), dtype=torch.int32)])
    x = randn(2, 4)
    for numbers in ((0.5, 3), (2, -1), (torch.tensor(7.0), torch.tensor(2, dtype=torch.int32))):
        assert_close(fast(x, *numbers), model(x, *numbers))
    for step, message in ((0.5, "must be a dense tensor, not float"), (2**40, "cannot hold")):
        with pytest.raises(TrtCompileError, match=message):
            fast(x, 1, step)


@pytest.mark.gpu
def test_a_cpu_scalar_attribute_varies_under_torch_compile():
    model, x = Keeps(lambda self, x: x.sin() / self.kept, None), randn(2, 4)
    model.kept = torch.tensor(2.0)
    fast = torch.compile(model, backend="trtcompile", options={"require_full_compilation": True})
    for _ in range(3):
        assert_close(fast(x), model(x))
        model.kept += 1


@pytest.mark.parametrize(
    ("model", "engines"),
    [
        (lambda x, n: x.repeat(n, 1) * n, 1),
        (lambda x, n: x * n if n > 2 else x + n, 2),
        (lambda x, n: sum(x * i for i in range(n)), 3),
    ],
    ids=["size", "branch", "loop"],
)
def test_an_int_takes_a_range(model, engines):
    calls = [(torch.randn(2, 4), n) for n in (1, 2, 3)]
    fast = check(model, *calls, inputs=[Input((2, 4)), range(1, 4)], engines=engines)
    with pytest.raises(ProfileError, match="is 4, which fits no profile"):
        fast(randn(2, 4), 4)


def test_example_tensors_keep_a_programs_ranges():
    def exported(dim):
        return torch.export.export(Function(torch.sin), (randn(3),), dynamic_shapes=[({0: dim},)])

    program = exported(Dim("n", min=2, max=8))
    fast = compile_model(program, [randn(5)])
    assert fast.profile_table.inputs[0].ranges == (((2, 5, 8),),)
    assert_matches(fast, torch.sin, (torch.randn(8),))
    with pytest.raises(ProfileError, match=r"is 9 in the example.*2 to 8"):
        compile_model(program, [randn(9)])
    with pytest.raises(ProfileError, match=r"needs args_0.shape\[0\] <= 8"):
        compile_model(program, [Input((9,))])
    with pytest.warns(TrtCompileWarning, match="fixed at the example's 5"):
        compile_model(exported(Dim("n")), [randn(5)])


class Untraceable(nn.Module):
    """It branches on values, calls one block under two names, and reads another's weight."""

    def __init__(self):
        super().__init__()
        self.backbone = self.again = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.heads = nn.ModuleList([Function(lambda x: x), nn.Linear(4, 2)])
        self.heads[0].inner = nn.Linear(4, 4)

    def forward(self, x):
        y = self.again(self.backbone(x))
        return self.heads[1](self.heads[0](y if y.sum() > 0 else -y))


def test_the_submodules_of_an_untraceable_model_compile_in_place():
    model = Untraceable().to(DEVICE)
    eager = copy.deepcopy(model)
    with pytest.raises(TrtCompileError, match=r"submodules: backbone, heads\.0, heads\.1\."):
        trtcompile.compile(model, [ROWS])
    with pytest.raises(TrtCompileError, match="no submodule 'neck'"):
        trtcompile.compile_submodules(model, [randn(2, 4)], ["neck"])
    with pytest.raises(TrtCompileError, match="fails on an example call"):
        trtcompile.compile_submodules(model, [randn(2, 5)])
    calls = [randn(2, 4), (randn(1, 4),), {"x": randn(6, 4)}]
    compiled = trtcompile.compile_submodules(model, calls, ["backbone", "heads.1"])
    assert compiled == {"backbone": model.again, "heads.1": model.heads[1]}
    assert all(fast.engines for fast in compiled.values())
    with torch.no_grad():
        assert_close(model(x := randn(4, 4)), eager(x))


def test_a_torchvision_detector_runs_with_its_backbone_and_head_compiled():
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Conv2d(3, 8, 3, 8, 1)
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    sizes = {"min_size": 32, "max_size": 32, "score_thresh": 0, "detections_per_img": 4}
    model = detection.RetinaNet(backbone, 3, anchor_generator=anchors, **sizes).eval().to(DEVICE)
    images = [on_device(torch.rand(3, 32, 32))]
    with torch.no_grad():
        expected = model(images)
        compiled = trtcompile.compile_submodules(model, [images])
        assert_close(model(images)[0]["scores"], expected[0]["scores"])
    assert [name for name, fast in compiled.items() if fast.engines] == ["backbone", "head"]


def test_tensors_may_pass_through_kwargs():
    class Model(nn.Module):
        def forward(self, x, **more):
            return x * more["gain"] + more["shift"]

    fast = compile_model(Model(), [ROWS], kwarg_inputs={"shift": ROWS, "gain": 2})
    x, shift = randn(3, 4), randn(3, 4)
    assert_close(fast(x, gain=2, shift=shift), Model()(x, gain=2, shift=shift))
