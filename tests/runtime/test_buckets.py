"""Calls are padded to buckets and cut back, and padding that would change a result is refused."""

import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from contract import gpu_runtimes
from harness import (
    DEVICE,
    RUNTIME,
    assert_close,
    assert_matches,
    check,
    compile_model,
    on_device,
    stand_in,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import trtcompile
from trtcompile import Input, ProfileError, TrtCompileWarning
from trtcompile.artifact.padding import Padding
from trtcompile.runtime.module import CompiledModule as Module
from trtcompile.runtime.variant import VariantRunner

BUCKETS = {0: [1, 2, 4], 1: [4, 16]}


def tokens(buckets=BUCKETS, **more):
    ranges = {"min_shape": (1, 1), "opt_shape": (2, 8), "max_shape": (4, 16)}
    return Input(**ranges, dtype=torch.int64, buckets=buckets, **more)


def rows(buckets, width=8, **more):
    ranges = {"min_shape": (1, width), "opt_shape": (4, width), "max_shape": (16, width)}
    return Input(**ranges, buckets=buckets, **more)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.qkv = nn.Embedding(50, 16), nn.Linear(16, 48)

    def forward(self, ids, mask):
        q, k, v = self.qkv(self.table(ids) * mask[..., None])[:, None].chunk(3, -1)
        hidden = F.scaled_dot_product_attention(q, k, v, mask[:, None, None] != 0)[:, 0]
        pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)
        return {"hidden": hidden, "pooled": pooled, "scores": hidden @ hidden.mT}


def request(batch, length, seed=0):
    lengths = torch.tensor([random.Random(seed + row).randint(1, length) for row in range(batch)])
    return torch.randint(50, (batch, length)), (torch.arange(length) < lengths[:, None]).long()


@pytest.fixture(scope="module")
def encoder():
    model = Encoder().eval()
    return model, compile_model(model, [tokens(), tokens()])


@settings(max_examples=20)
@given(batch=st.integers(1, 4), length=st.integers(1, 16), seed=st.integers(0, 99))
def test_padded_calls_equal_unpadded_ones(encoder, batch, length, seed):
    model, fast = encoder
    call = request(batch, length, seed)
    assert_matches(fast, model, call)
    assert all(x.is_contiguous() for x in fast(*(x.to(DEVICE) for x in call)).values())


class Scored(nn.Module):
    def forward(self, x, ids):
        return ids.amax(1), x * ids[..., None], ids + 1


def scored(**options):
    buckets = {0: [4], 1: [16]}
    ranges = {"min_shape": (1, 1, 3), "opt_shape": (2, 8, 3), "max_shape": (4, 16, 3)}
    inputs = [Input(**ranges, buckets=buckets), tokens(buckets, pad_value=-(2**40))]
    return compile_model(Scored(), inputs, **options)


def test_one_engine_is_told_how_to_pad_and_cut():
    fast = scored()
    route = fast._serving.dispatcher.routes.find(0, [(4, 5, 3), (4, 5)])
    assert route.engine_padding.grown == [(0, (4, 16, 3), 0), (1, (4, 16), -(2**40))]
    wiring = route.destination.runner.wiring
    assert route.engine_padding.cuts == [(wiring.outputs[1], 1, 5), (wiring.outputs[2], 1, 5)]


@gpu_runtimes
def test_a_replay_pads_and_cuts_in_its_own_copies(runtime):
    fast, model = scored(runtime=runtime), Scored()
    with torch.inference_mode():
        fast.warmup()
    before = fast.serving_stats()["replays"]
    shapes = [(4, 15), (1, 1), (3, 16), (3, 5), (1, 9), (4, 1)]
    calls = [on_device((torch.randn(*x, 3), torch.randint(-50, -1, x))) for x in shapes]
    with mock.patch.object(Padding, "pad", side_effect=AssertionError("torch padded the call")):
        results = [fast(*call) for call in calls]
    assert fast.serving_stats()["replays"] == before + len(calls)
    for result, call in zip(results, calls, strict=True):
        assert_close(result, model(*call))
        assert all(x.is_contiguous() for x in result)
    x, ids = calls[3]
    assert_close(fast(x, ids.T.contiguous().T), results[3])  # which torch has to pad


def test_each_bucket_is_a_checked_profile_that_no_public_count_includes(encoder):
    (engine,) = encoder[1].engines
    buckets = [((batch, length),) * 2 for batch in (1, 2, 4) for length in (4, 16)]
    assert sorted(engine.spec.fixed) == buckets
    assert {check.call.shapes for check in engine.artifact.checks} >= set(buckets)
    assert (engine.num_optimization_profiles, engine.active_profile_index) == (1, 0)
    assert "6 fixed shape(s)" in str(encoder[1].report)


def test_a_mask_that_is_only_indexed_is_padded_with_the_ids():
    class Indexing(Encoder):
        def forward(self, ids, mask):
            batch, length = (torch.arange(n, device=ids.device) for n in ids.shape)
            return super().forward(ids, mask.bool()[batch[:, None], length].long())

    fast = check(Indexing(), request(3, 5), request(1, 2), inputs=[tokens(), tokens()])
    assert len(fast.engines[0].spec.fixed) == 6
    with pytest.raises(ProfileError, match=r"mask.shape\[1\] == ids.shape\[1\] to pad them"):
        fast(request(3, 5)[0].to(DEVICE), request(3, 7)[1].to(DEVICE))


def test_independent_axes_with_one_declaration_keep_their_own_buckets():
    same = rows({0: [4, 16]})
    call = torch.randn(3, 8), torch.randn(9, 8)
    fast = check(lambda query, keys: query + keys.sum(0), call, inputs=[same, same])
    assert len(fast.engines[0].spec.fixed) == 4


def test_buckets_under_torch_compile():
    model = Encoder().eval().to(DEVICE)
    options = {"inputs": [tokens(), tokens()], "min_block_size": 1, "runtime": RUNTIME}
    fast = torch.compile(model, backend="trtcompile", dynamic=True, options=options)
    with torch.no_grad(), engine_shapes() as reached:
        for shape in [(3, 5), (2, 3), (1, 9)]:
            call = on_device(request(*shape))
            assert_close(fast(*call), model(*call))
    assert reached == [(4, 16), (2, 4), (1, 16)]


def test_harmful_padding_is_an_error_under_torch_compile():
    options = {"inputs": [rows({0: [4, 16]})], "min_block_size": 1}
    fast = torch.compile(lambda x: x.mean(0), backend="trtcompile", dynamic=True, options=options)
    with pytest.raises(ProfileError, match="axis 0"):
        fast(torch.randn(3, 8, device=DEVICE))


@contextlib.contextmanager
def engine_shapes():
    """The shape of the first input of each call that reaches a variant."""
    reached, run = [], VariantRunner.run

    def noting(self, inputs, *more):
        reached.append(tuple(inputs[0].shape))
        return run(self, inputs, *more)

    with mock.patch.object(VariantRunner, "run", noting), mock.patch.object(Module, "warmup"):
        yield reached


def test_a_saved_model_pads_and_counts(encoder, tmp_path):
    model, fast = encoder
    trtcompile.save(fast, tmp_path / "model.trtc")
    loaded = trtcompile.load(tmp_path / "model.trtc", runtime=RUNTIME, refuse_new_shapes=True)
    stand_in(loaded.engines[0], fast.engines[0].artifact.evaluate)
    assert loaded.engines[0].spec == fast.engines[0].spec
    loaded.warmup()
    for shape in [(3, 5), (4, 16), (1, 2)]:
        loaded(*(x.to(DEVICE) for x in request(*shape)))
    stats = loaded.serving_stats()
    assert {k: n for k, n in stats["calls_by_bucket"].items() if n} == {"4x16": 2, "1x4": 1}
    assert (stats["calls_by_profile"], stats["stalls"]) == ({"0": 3}, 0)
    assert (stats["input_elements"], stats["padding_elements"]) == (2 * 81, 2 * 51)
    assert_matches(loaded, model, request(3, 7))


def test_a_profile_that_ends_between_buckets_ends_in_its_own():
    short = {"name": "short", "min_shape": (1, 8), "opt_shape": (2, 8), "max_shape": (6, 8)}
    long = {"name": "long", "min_shape": (5, 8), "opt_shape": (9, 8), "max_shape": (16, 8)}
    inputs = [Input(profiles=[short, long], buckets={0: (4, 8, 16)})]
    fast = check(nn.Linear(8, 3), *[(torch.randn(n, 8),) for n in (1, 5, 7, 9)], inputs=inputs)
    with trtcompile.optimization_profile(fast, "long"):
        fast(torch.ones(5, 8, device=DEVICE))
    assert [shapes[0][0] for shapes in fast.engines[0].spec.fixed] == [4, 6, 8, 16]
    assert fast.engines[0].active_profile_index == 1


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x[1:] * 2, torch.cat([x, x], 1).T + 1),
        lambda x: (x.sin(), x.shape[0]),
        lambda x: x.mul_(2).sum(1),
        lambda x: torch.lgamma(x.exp() + 1).cumsum(0),
    ],
    ids=["derived sizes", "a size", "a written input", "two engines"],
)
def test_every_kind_of_result_is_cut(model):
    calls = [(torch.randn(n, 8),) for n in (3, 4, 5)]
    ranges = {"min_shape": (3, 8), "opt_shape": (4, 8), "max_shape": (8, 8)}
    check(
        model, *calls, inputs=[Input(**ranges, buckets={0: [4, 8]})], engines=None, fallbacks=None
    )


def test_the_pad_value_is_the_one_that_the_model_ignores():
    inputs = [rows({0: [4, 16]}, pad_value=-torch.inf)]
    check(lambda x: x.amax(0), (-torch.rand(3, 8),), inputs=inputs)
    with pytest.raises(ProfileError, match=r"'args_0', axis 0, with 0.0 changes the results"):
        compile_model(lambda x: x.amax(0), [rows({0: [4, 16]})])


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total += x.cos().sum(0)
        return x + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.mean(0),
        lambda x: x[-1] * 2,
        lambda x: x.flip(0),
        lambda x: x.softmax(0),
        lambda x: x.T.flatten() * 2,
        lambda x: x * (x.shape[0] > 12),
        Total(),
    ],
    ids=["mean", "last row", "flip", "softmax", "flattened", "large sizes", "a buffer"],
)
def test_padding_that_changes_a_result_is_refused(model, dtype):
    with pytest.raises(ProfileError, match=r"axis 0, .* changes the results: from \d+ to \d+"):
        compile_model(model, [rows({0: [2, 4, 8, 16]}, dtype=dtype)])


def test_the_error_names_only_the_axis_to_blame():
    with pytest.raises(ProfileError, match="axis 1") as error:
        compile_model(Encoder(), [tokens(), tokens(pad_value=1)])
    assert "axis 0" not in str(error.value)


def test_a_model_that_cannot_be_compared_warns():
    with pytest.warns(TrtCompileWarning, match="Nothing shows that padding"):
        compile_model(lambda x: (x - 9).log(), [rows({0: [4, 16]})])


@pytest.mark.parametrize("sizes", [(16, 4, 8), range(4, 17, 4), {4, 16}, torch.tensor([16, 4])])
def test_buckets_may_be_any_collection_in_any_order(sizes):
    assert rows({-2: sizes}) == rows({0: sorted(map(int, sizes))})
    assert eval(repr(rows({0: sizes}))) == rows({0: sizes})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"buckets": {0: [4, 8]}}, "does not reach the maximum, 16"),
        ({"buckets": {0: [4, 16, 32]}}, r"32 lies outside the axis's range, 1\.\.16"),
        ({"buckets": {0: [0, 16]}}, "0 lies outside"),
        ({"buckets": {1: [8]}}, "axis 1: the axis is fixed at 8"),
        ({"buckets": {2: [8]}}, "axis 2, but the input has rank 2"),
        ({"buckets": {0: [16], -2: [16]}}, "twice"),
        ({"buckets": {0: [4.5, 16]}}, "a list of integers"),
        ({"buckets": [4, 16]}, "must be a dict with axes as its keys"),
        ({"buckets": {0: [16]}, "pad_value": None}, "pad_value must be a number"),
        ({"buckets": {0: [16]}, "pad_value": 0.5, "dtype": torch.int64}, "torch.int64 can hold"),
        ({"buckets": {0: [16]}, "pad_value": 300, "dtype": torch.int8}, "torch.int8 can hold"),
    ],
)
def test_bad_buckets(given, message):
    with pytest.raises(ProfileError, match=message):
        rows(**given)


@pytest.mark.parametrize("other", [None, {0: [8, 16]}])
def test_tied_axes_need_the_same_buckets(other):
    with pytest.raises(ProfileError, match=r"differ between tied axes: input 'args_1', axis 0"):
        compile_model(torch.add, [rows({0: [4, 16]}), rows(other)])


def test_the_number_of_buckets_is_limited():
    with pytest.raises(ProfileError, match=r"multiply to 256 shapes .* the limit is 64"):
        compile_model(lambda x, y: (x + 1, y + 1), [rows({0: range(1, 17)})] * 2)
