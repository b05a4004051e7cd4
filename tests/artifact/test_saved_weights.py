"""Saved models that are refitted, that come without weights, or that stream them."""

import dataclasses
import io

import pytest
import safetensors.torch
import torch
from harness import DEVICE, RUNTIME, assert_close, assert_matches, compile_model
from native import Program, Refused
from refit_models import refittable, retrained, tokens
from torch import nn

import trtcompile
from trtcompile import TrtCompileError, TrtCompileWarning
from trtcompile.artifact.format import container, files
from trtcompile.runtime import refitting
from trtcompile.runtime.module import CompiledModule
from trtcompile.tools.cli import main

SPLIT = {"torch_executed_ops": ["aten.embedding"], "fallbacks": 1, "weight_dtype": torch.int8}


@pytest.fixture
def handed(monkeypatch):
    """Without a GPU TensorRT has no refitter, so this collects the weights that it would get."""
    calls = []
    monkeypatch.setattr(refitting, "refitted_plan", lambda plan, x, *_: calls.append(x) or plan)
    monkeypatch.setattr(refitting, "_stripped_plan", lambda *_: b"stripped")
    return calls


@pytest.fixture
def as_from_a_gpu():
    model, fast = refittable(runtime="reference", **SPLIT)
    engines = (dataclasses.replace(x, family="a", rebuild=None) for x in fast.artifact.engines)
    return model, CompiledModule(fast.artifact.with_engines(engines), fast.placement)


def derived(model):
    """The engine's weights and the program's constants, from a compilation of their own."""
    artifact = refittable(model, runtime="reference", **SPLIT)[1].artifact
    found = artifact.variants[0].derivations.run(artifact.weights.values)
    return [x for at, x in found.items() if at.engine == 0], constants(artifact)


def constants(artifact):
    return [x.cpu() for x in artifact.program.attributes.values()]


def test_a_file_holds_all_that_a_partial_refit_needs(as_from_a_gpu, handed, tmp_path):
    model, fast = as_from_a_gpu
    trtcompile.save(fast, tmp_path / "model.trtc")
    loaded = trtcompile.load(tmp_path / "model.trtc", device="cpu")
    assert loaded.artifact.engines[0].checks
    part = {k: retrained(model).state_dict()[k] for k in ("k.weight", "norm.bias", "head.weight")}
    loaded.refit(part)
    model.load_state_dict(part, strict=False)
    assert_close((handed[-1], constants(loaded.artifact)), derived(model))
    assert not loaded.artifact.engines[0].checks, "they hold results of the old weights"


def test_a_file_without_weights_takes_them_at_load(as_from_a_gpu, handed, tmp_path, capsys):
    model, fast = as_from_a_gpu
    trtcompile.save(fast, path := tmp_path / "model.trtc", weights=False)
    assert sum(map(len, files.read(path)[1])) < model.table.weight.nbytes / 10
    lacking = {k: x for k, x in model.state_dict().items() if k != "v.weight"}
    for weights, message in [(None, "saved without weights"), (lacking, "'v.weight' is missing")]:
        with pytest.raises(TrtCompileError, match=message):
            trtcompile.load(path, device="cpu", weights=weights)
    for weights in (model, retrained(model)):
        safetensors.torch.save_model(weights, given := tmp_path / "model.safetensors")
        loaded = trtcompile.load(path, device="cpu", weights=given).artifact
        assert_close((handed[-1], constants(loaded)), derived(weights))
        assert bool(loaded.engines[0].checks) == (weights is model)
    assert main(["inspect", str(path)]) == 0
    assert "left out" in capsys.readouterr().out
    with Program("drive_model", "host") as program, pytest.raises(Refused, match="saved without"):
        program("open", path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x["digests"].popitem(),
        lambda x: x["values"].popitem(),
        lambda x: x["entries"][0][1].append(2),
        lambda x: x["derivations"].clear(),
        lambda x: x["derivations"][0]["sources"].pop(),
        lambda x: x["derivations"][0]["destinations"][0].__setitem__(0, 7),
    ],
)
def test_weights_that_do_not_add_up_are_refused(as_from_a_gpu, tmp_path, damage):
    trtcompile.save(as_from_a_gpu[1], path := tmp_path / "model.trtc")
    document, parts = files.read(path)
    damage(document["weights"])
    container.Packed("model", document, parts).write(path)
    with pytest.raises(TrtCompileError, match="does not follow format"):
        trtcompile.load(path, device="cpu")


def test_a_model_from_the_reference_runtime_is_saved_with_its_weights_frozen(reload):
    model, fast = refittable(runtime="reference")
    before = fast.engines[0].plan
    fast.refit(other := retrained(model))
    assert fast.engines[0].plan != before
    with pytest.raises(TrtCompileError, match="compiled on a GPU"):
        trtcompile.save(fast, io.BytesIO(), weights=False)
    with pytest.warns(TrtCompileWarning, match="cannot be refitted"):
        loaded = reload(fast)
    assert_matches(loaded, other, (tokens(),))
    with pytest.raises(TrtCompileError, match="frozen"):
        loaded.refit(model)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"weight_dtype": torch.int4, "weight_group_size": 16}])
def test_loaded_files_are_refitted_on_the_gpu(tmp_path, options):
    model, fast = refittable(**options)
    other, ids = retrained(model), tokens()
    expected = refittable(other, cache=False, **options)[1](ids)
    for weights in (True, False):
        trtcompile.save(fast, path := tmp_path / "model.trtc", weights=weights)
        loaded = trtcompile.load(path, runtime=RUNTIME, weights=None if weights else model)
        assert not loaded.engines[0].check(again=True)
        assert_close(loaded(ids), fast(ids))
        loaded.refit(other)
        assert_close(loaded(ids), expected)


def wide(layers):
    return nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()) for _ in range(layers)))


@pytest.mark.gpu
def test_a_file_without_weights_is_small(tmp_path):
    fast = compile_model(wide(8), [torch.randn(4, 1024)], refittable=True)
    trtcompile.save(fast, path := tmp_path / "model.trtc", weights=False)
    assert path.stat().st_size < len(fast.engines[0].plan) / 10


def test_a_weight_budget_is_set_at_load(tmp_path):
    model, x = wide(8 if DEVICE.type == "cuda" else 1), torch.randn(4, 1024, device=DEVICE)
    fast = compile_model(model, [x], enable_weight_streaming=True)
    plain = compile_model(model, [x])
    assert fast.engines[0].plan != plain.engines[0].plan
    assert_matches(fast, model, (x,))
    trtcompile.save(fast, path := tmp_path / "model.trtc")
    trtcompile.save(plain, frozen := tmp_path / "plain.trtc")
    size = len(fast.engines[0].plan)
    for budget in (0, size / 2, 2 * size):
        loaded = trtcompile.load(path, runtime=RUNTIME, weight_budget=budget)
        if DEVICE.type == "cuda":
            assert_matches(loaded, model, (x,), (-x,))
            assert bool(loaded.serving_stats()["replays"]) == (budget > size)
    for budget, message in [(0.5, "in bytes"), (-1, "must be in 0"), ("1GB", "must be int")]:
        with pytest.raises(TrtCompileError, match=message):
            trtcompile.load(path, weight_budget=budget)
    with pytest.raises(TrtCompileError, match="stream_weights=True"):
        trtcompile.load(frozen, weight_budget=size)


def test_engines_share_a_budget_by_their_sizes(monkeypatch):
    model = nn.Sequential(wide(1), nn.Softplus(), wide(3))
    options = {"torch_executed_ops": ["aten.softplus"], "engines": 2, "fallbacks": 1}
    fast = compile_model(model, [x := torch.randn(4, 1024)], weight_budget=4 << 20, **options)
    shares, create = [], fast.placement.executor
    monkeypatch.setattr(fast.placement, "executor", lambda *x: shares.append(x[1]) or create(*x))
    assert_matches(fast, model, (x,))
    assert shares == pytest.approx([0.25, 0.75], abs=0.03)
