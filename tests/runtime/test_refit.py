"""After a refit, a model computes what eager does with the new weights."""

import concurrent.futures
import copy
import gc
import threading
import warnings
import weakref

import peft
import pytest
import safetensors.torch
import torch
import torchvision
import transformers
from generation_models import assert_generates, generator_of, prompts, request, tiny
from harness import DEVICE, assert_close, assert_matches, check, compile_model, ranged, stand_in
from refit_models import Mixed, refittable, retrained, tokens
from test_architectures import enliven
from torch import nn

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.artifact.choices import Choices
from trtcompile.compiler.engines import Draft
from trtcompile.compiler.refit_support import check_refit_support
from trtcompile.converters import registry
from trtcompile.network.recorder import Recorder
from trtcompile.runtime import saving
from trtcompile.runtime.engine import Engine

FP8 = torch.float8_e4m3fn


@pytest.fixture
def pair():
    return copy.deepcopy(refittable())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": torch.float16},
        {"weight_dtype": torch.int8},
        {"weight_dtype": torch.int4, "weight_group_size": 16},
        {"weight_dtype": FP8},
        {"choices": Choices({("projections", ""): "apart"})},
        {"torch_executed_ops": ["aten.conv1d", "aten.embedding"], "engines": 2, "fallbacks": 2},
    ],
    ids=str,
)
def test_a_refit_gives_what_a_new_compile_would(options):
    model, fast = refittable(**options)
    other, ids = retrained(model), tokens()
    before = fast(ids)
    fast.refit(other)
    assert_close(fast(ids), refittable(other, **options)[1](ids))
    assert not torch.allclose(fast(ids), before, rtol=0.1)
    if not options.keys() & {"precision", "weight_dtype"}:
        assert_matches(fast, other, (ids,), (tokens(9),))
    fast.refit(model.state_dict())
    assert_close(fast(ids), before)


def test_any_part_of_the_weights_may_change_and_later_edits_are_not_seen(pair):
    model, fast = pair
    new, expected = retrained(model).state_dict(), copy.deepcopy(model)
    for name in ("k.weight", "norm.running_var", "q.bias", "head.weight", "temperature"):
        fast.refit({name: new[name]})
        expected.load_state_dict({name: new[name]}, strict=False)
        new[name].zero_()
        model.v.weight.data.zero_()
        assert_matches(fast, expected, (tokens(),))


def test_weights_as_people_have_them(pair, tmp_path):
    model, fast = pair
    parent = nn.ModuleDict({"fast": fast})

    def in_a_file(other):
        safetensors.torch.save_model(other, tmp_path / "model.safetensors")  # drops a tied name
        return tmp_path / "model.safetensors"

    for load in (
        lambda x: fast.load_state_dict(x.state_dict()),
        lambda x: parent.load_state_dict(nn.ModuleDict({"fast": x}).state_dict()),
        lambda x: fast.refit(str(in_a_file(x))),
        lambda x: fast.refit(in_a_file(x).parent),
        lambda x: fast.refit(
            {
                f"module.{k}": v.double().cpu() if v.is_floating_point() else v
                for k, v in x.state_dict().items()
            }
        ),
    ):
        load(other := retrained(model))
        assert_matches(fast, other, (tokens(),))


def test_bad_weights_are_named_and_change_nothing(pair, tmp_path):
    model, fast = pair
    new, engines = retrained(model).state_dict(), fast.engines
    (tmp_path / "pickled").write_bytes(b"PK" * 20)
    lacking = retrained(model)
    lacking.k = nn.Identity()
    for given, message in [
        (new | {"q.wieght": new["q.weight"]}, r"no weight 'q.wieght'.* 'q.weight'"),
        (new | {"v.bias": torch.zeros(3)}, r"'v.bias' has the shape \(3,\).*\(32,\)"),
        (new | {"v.bias": torch.zeros(32, dtype=torch.int8)}, "'v.bias' is torch.int8"),
        (new | {"v.bias": torch.zeros(32, device="meta")}, "'v.bias' has no data"),
        (
            new | {"head.weight": new["head.weight"] + 1},
            "'table.weight' and 'head.weight' were tied",
        ),
        (new | {"norm.running_var": -new["norm.running_var"]}, "shaped by .*'norm.running_var'"),
        ({"epoch": 3, "model": new}, "'epoch' is a int"),
        (lacking, "'k.weight' is missing"),
        ([new], "not as a list"),
        (tmp_path / "absent", "no safetensors file"),
        (tmp_path / "pickled", "Cannot read .* as safetensors"),
    ]:
        with pytest.raises(TrtCompileError, match=message):
            fast.refit(given)
    with pytest.raises(TrtCompileError, match=r"'conv.bias' is missing"):
        fast.load_state_dict({k: x for k, x in new.items() if k != "conv.bias"})
    fast.refit({"unread.bias": torch.ones(2)})
    assert fast.engines == engines
    assert_matches(fast, model, (tokens(),))


def test_a_frozen_model_names_the_option():
    model = nn.Linear(4, 4)
    fast = compile_model(model, [torch.randn(2, 4)])
    with pytest.raises(TrtCompileError, match=r"frozen .* refittable=True"):
        fast.refit(model)


def test_a_call_that_is_under_way_ends_on_the_old_weights(monkeypatch):
    model, fast = refittable(torch_executed_ops=["aten.erf"], engines=2, fallbacks=1)
    other, ids, run, first = retrained(model), tokens(), Engine.run, fast.engines[0]

    def refit_between_engines(engine, *args):
        if engine is first:
            (thread := threading.Thread(target=fast.refit, args=[other])).start()
            thread.join()
        return run(engine, *args)

    monkeypatch.setattr(Engine, "run", refit_between_engines)
    with torch.no_grad():
        assert_close(fast(ids), model(ids))
    assert_matches(fast, other, (ids,))


def test_a_refit_keeps_the_state_of_serving_and_frees_the_old_engines():
    class Counting(Mixed):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, ids):
            return super().forward(ids) + self.calls.add_(1)

    model, fast = refittable(Counting(), refuse_new_shapes=True, fallbacks=None)
    fast.warmup([(2, 7)])
    fast.engines[0].set_active_profile(0)
    fast(ids := tokens(7))
    old, other = weakref.ref(fast.engines[0]), retrained(model)
    gc.disable()
    try:
        fast.refit(other)
        assert old() is None
    finally:
        gc.enable()
    other.calls.fill_(1)
    with torch.no_grad():
        assert_close(fast(ids), other(ids))
    assert fast.serving_stats()["calls"] == 2 and not fast.engines[0].auto_select_profiles
    with pytest.raises(trtcompile.ProfileError, match="refuse_new_shapes"):
        fast(tokens(8))
    fast.load_state_dict({f"module.{k}": x for k, x in model.state_dict().items()})
    assert fast.calls == 0


def test_what_a_state_dict_leaves_out_is_reported(pair):
    model, fast = pair
    part = {k: x for k, x in retrained(model).state_dict().items() if k != "v.bias"}
    assert fast.load_state_dict(part, strict=False).missing_keys == ["v.bias"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"0.v.bias"'):
        nn.Sequential(fast).load_state_dict({f"0.{k}": x for k, x in part.items()})


def test_a_pin_outlasts_a_refit():
    model, inputs = nn.Linear(4, 4), [ranged((1, 4), (2, 4))]
    fast = compile_model(model, inputs, refittable=True, auto_select_profiles=False)
    with trtcompile.optimization_profile(fast, 1):
        fast.refit(other := retrained(model))
        assert_matches(fast, other, (torch.randn(2, 4),))
    assert fast.engines[0].active_profile_index == 0


def test_dynamo_follows_a_refit_and_an_exported_program_keeps_its_weights(monkeypatch):
    model, x, graphs = nn.Linear(4, 4), torch.randn(2, 4, device=DEVICE), []
    fast = compile_model(model, [x], refittable=True)
    traced = torch.compile(fast, fullgraph=True, backend=lambda x, _: graphs.append(x) or x)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The saved model cannot be refitted")
        exported, evaluate = torch.export.export(fast, (x,)), fast.engines[0].artifact.evaluate

    def load(*args, plain=saving.load, **kwargs):
        stand_in((loaded := plain(*args, **kwargs)).engines[0], evaluate)
        return loaded

    monkeypatch.setattr(saving, "load", load)
    for weights in (model, retrained(model)):
        fast.refit(weights)
        assert_close((traced(x), exported.module()(x)), (weights(x), model(x)))
    assert len(graphs) == 1


class Marked(torch.Tensor):
    pass


class Unusual(nn.Module):
    """A parameter that calls write to, indices, a subclass, and a view into a shared storage."""

    def __init__(self):
        super().__init__()
        self.table, self.columns = nn.Embedding(24, 4, max_norm=1), nn.Buffer(torch.tensor([1, 2]))
        self.scale = nn.Parameter(torch.randn(4).as_subclass(Marked))
        self.bias, self.matrix = map(nn.Parameter, torch.randn(20).split([4, 16]))
        self.turned = self.matrix.detach().view(4, 4).T

    def forward(self, ids):
        thirds = (torch.arange(4, device=ids.device) / 3 + torch.full_like(self.bias, 0.1)).sin()
        x = self.table(ids) @ self.turned * self.scale + (self.bias + thirds + torch.tensor(1) / 7)
        return x.index_select(-1, self.columns)


def test_unusual_weights_are_followed_whatever_the_default_type():
    with DEVICE:
        fast, other = refittable(Unusual(), engines=None, fallbacks=None)[1], Unusual()
    other.columns.copy_(torch.tensor([3, 0]))
    torch.set_default_dtype(torch.bfloat16)
    try:
        fast.refit(other)
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.no_grad():
        assert_close(fast(ids := tokens()), other(ids).as_subclass(torch.Tensor))
    with pytest.raises(TrtCompileError, match="first values of 'columns'"):
        fast.refit({"columns": torch.tensor([4, 0])})


@pytest.mark.parametrize("change", [lambda x: x[:2], lambda x: x.T.contiguous()])
def test_a_state_dict_that_hides_a_weight_is_refused(change):
    model = nn.Linear(4, 4)
    model.register_state_dict_post_hook(lambda _, x, *__: x.update(weight=change(x["weight"])))
    with pytest.raises(TrtCompileError, match="could not change 'weight'"):
        compile_model(model, [torch.randn(2, 4)], refittable=True)


def test_a_cached_engine_that_cannot_be_refitted_is_built_again(monkeypatch, tmp_path):
    def refuse(*_):
        raise TrtCompileError("It has folded a weight.")

    monkeypatch.setattr(Draft, "family", "one-for-all")
    monkeypatch.setattr("trtcompile.compiler.engines.refitted_plan", refuse)
    options = {"refittable": True, "cache": True, "cache_dir": tmp_path}
    models, x = (nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    assert len({check(model, (x,), **options).engines[0].plan for model in models}) == 2


def test_each_variant_and_a_method_are_refitted():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.many = nn.Linear(4, 4), nn.Linear(4, 4)
            self.turned = self.many.weight.detach().T

        def decode(self, x):
            return self.one(x) if x.shape[0] == 1 else x @ self.turned

    with DEVICE:
        model, other = Branching(), Branching()
    fast = trtcompile.compile(model.decode, [ranged((1, 4), ((2, 3, 4), 4))], refittable=True)
    assert len(fast.engines) == 2 and not fast.report.repairs
    fast.refit(other)
    assert_matches(fast, other.decode, (torch.randn(1, 4),), (torch.randn(3, 4),))


def test_weights_that_share_a_storage_or_have_other_strides():
    def create():
        model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3))
        model.to(DEVICE, memory_format=torch.channels_last)
        model[0].bias.data, model[1].bias.data = torch.randn(4, 2, device=DEVICE).unbind(1)
        return model

    x = torch.randn(1, 4, 6, 6, device=DEVICE)
    fast = compile_model(torch.export.export(create(), (x,)), refittable=True)
    fast.refit(torch.export.export(other := create(), (x,)))
    assert_matches(fast, other, (x,))


def test_a_weight_that_a_converter_reads_cannot_change_unnoticed(monkeypatch):
    def through_numpy(x, y):
        return x * x.net.constant(torch.from_numpy(y.value.cpu().numpy().copy()))

    class Scaled(nn.Linear):
        def forward(self, x):
            return (x @ self.weight) * self.bias

    monkeypatch.setitem(registry.CONVERTERS, torch.ops.aten.mul.Tensor, through_numpy)
    model, x = Scaled(4, 4), torch.randn(2, 4)
    fast = compile_model(model, [x], refittable=True)
    with pytest.raises(TrtCompileError, match="first values of 'bias'"):
        fast.refit(retrained(model))
    model.weight.data.add_(1)
    fast.refit(model)
    assert_matches(fast, model, (x,))


def test_tensorrt_accepts_a_name_for_every_weight(pair):
    """A refittable build needs a GPU, but the names that it is given do not."""
    model, _ = pair
    fast = refittable(model, runtime="reference", weight_dtype=torch.int4)[1].artifact
    weights = list(fast.variants[0].derivations.run(fast.weights.values).values())
    definition = Recorder.replayed(fast.engines[0].rebuild.args[0], weights).definition
    definition.name_weights()
    marked = [definition.network.mark_weights_refittable(f"weights_{i}") for i in (0, len(weights))]
    assert marked == [True, False]


def with_adapter(model):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(copy.deepcopy(model), settings).eval()


def test_a_generator_takes_an_adapter_and_drops_it_again():
    model, given = tiny("llama", num_hidden_layers=1), prompts(3, 5)
    fast, adapted = generator_of(model, [(3, 4, 32)], refittable=True), with_adapter(model)
    plain, before = assert_generates(fast, model, given), copy.deepcopy(adapted.state_dict())
    fast.refit(adapted)
    assert_close(adapted.state_dict(), before)
    assert not assert_generates(fast, adapted, given).equal(plain)
    adapted.merge_adapter()
    with adapted.disable_adapter():
        fast.refit(adapted)
    assert_generates(fast, model, given)
    fast.load_state_dict(with_adapter(model).merge_and_unload().state_dict())
    assert not fast.generate(**given, max_new_tokens=8).equal(plain)


def test_the_parts_of_an_encoder_decoder_are_refitted_together():
    model = tiny("t5")
    fast = generator_of(model, [(2, 2, 16)], 2, 16, refittable=True)
    broken = retrained(model).state_dict()
    del broken["decoder.final_layer_norm.weight"]
    with pytest.raises(TrtCompileError, match=r"'decoder.final_layer_norm.weight' is missing"):
        fast.load_state_dict(broken)
    assert_generates(fast, model, given := request(model, 3, 5))
    fast.refit(other := retrained(model))
    assert_generates(fast, other, given)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the build may succeed")
def test_a_library_that_cannot_build_for_refit_is_named_with_the_remedy():
    with pytest.raises(
        TrtCompileError, match=r"(?s)could not build.*needs a GPU.*tensorrt-rtx-cu12"
    ):
        check_refit_support(DEVICE, ())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=str)
def test_a_refittable_plan_keeps_its_weights_in_bytes_or_says_so(dtype):
    model, x = nn.Linear(4096, 4096).half(), torch.randn(4, 4096).half()
    fast = compile_model(model, [x], refittable=True, weight_dtype=dtype)
    is_widened = "stores its int8 weight in float16" in str(fast.report)
    assert is_widened == (dtype == torch.int8)
    assert 1 <= len(fast.engines[0].plan) / model.weight.numel() / (1 + is_widened) < 1.15


@pytest.mark.gpu
def test_the_engine_cache_serves_other_weights(caplog):
    model, _ = refittable()
    with caplog.at_level("INFO", "trtcompile"):
        other, fast = refittable(retrained(model))
    assert "Found the engine" in caplog.text and "Built an engine" not in caplog.text
    assert_matches(fast, other, (tokens(),))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["BERT", "ResNet-50", "Llama"])
@torch.no_grad()
def test_calls_in_another_thread_see_the_old_weights_or_the_new(name):
    x = torch.randint(3, 60, (2, 16), device=DEVICE)
    if name == "ResNet-50":
        model, x = enliven(torchvision.models.resnet50()), torch.randn(2, 3, 64, 64, device=DEVICE)
    elif name == "BERT":
        model = enliven(transformers.BertModel(transformers.BertConfig(num_hidden_layers=2)))
    else:
        model = tiny("llama", use_cache=False)
    model.to(DEVICE)
    other = with_adapter(model) if name == "Llama" else retrained(model)
    fast, seen, done = compile_model(model, [x], refittable=True), [], threading.Event()
    fast.warmup()

    def serve():
        while not done.wait(1e-3):
            seen.append(fast(x)[0])

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve)
        try:
            for weights in (other, model, other):
                fast.refit(weights)
                replays = fast.serving_stats()["replays"]
                assert_close(fast(x)[0], weights(x)[0])
                assert fast.serving_stats()["replays"] > replays
        finally:
            done.set()
        served.result()
    expected = model(x)[0], other(x)[0]
    assert len(seen) > 3
    for result in seen:
        assert_close(result, min(expected, key=lambda y: (y - result).norm()))


def test_a_sparse_buffer_is_named_and_the_rest_can_be_refitted():
    model, other, x = nn.Linear(4, 4), nn.Linear(4, 4).to(DEVICE), torch.randn(2, 4)
    model.edges = nn.Buffer(torch.eye(4).to_sparse())
    fast = compile_model(model, [x], refittable=True)
    with pytest.raises(TrtCompileError, match=r"'edges' is sparse.*state dict without it"):
        fast.refit(model)
    fast.refit(other.state_dict())
    assert_matches(fast, other, (x,))


def test_a_checked_buffer_of_indices_is_refitted_and_still_checked():
    class Picking(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.tensor([0, 1]))

        def forward(self, x):
            return x.index_select(0, self.rows).sin()

    model, x = Picking(), torch.randn(4, 2, device=DEVICE)
    fast = compile_model(model, [x], refittable=True, check_indices=True, fallbacks=None)
    fast.refit({"rows": torch.tensor([3, 2])})
    assert_close(fast(x), x[[3, 2]].sin())
    with pytest.raises(TrtCompileError, match=r"out of range|first values of 'rows'"):
        fast.refit({"rows": torch.tensor([4, 2])})
        fast(x)
