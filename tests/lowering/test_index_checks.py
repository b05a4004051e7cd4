"""Under `check_indices`, a bad index raises as in eager, and the call changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from backend_harness import lazy
from harness import (
    DEVICE,
    RUNTIME,
    assert_close,
    assert_matches,
    check,
    compile_model,
    on_device,
    ranged,
    stand_in,
)
from torch import nn

import trtcompile
from trtcompile.artifact.ops import check_index
from trtcompile.errors import OutOfRangeError

# Each takes a table of 6 rows and 4 columns, and two indices that count its rows.
WRAPPING = {
    "index": lambda x, i: x[i],
    "index, on a later axis": lambda x, i: x.t()[i.clamp(0, 1), i],
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "take": lambda x, i: x[:, 0].take(i),
    "put": lambda x, i: x[:, 0].put(i, x[0, :2]),
}
PLAIN = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.t().index_select(-1, i),
    "gather": lambda x, i: x.gather(0, i[:, None].expand(2, 4)),
    "gather, by a computed index": lambda x, i: x.gather(0, (i * 1)[:, None]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x, "amax"),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "one_hot": lambda x, i: F.one_hot(i, 6) * x[:2, :1],
    "cross_entropy": lambda x, i: F.cross_entropy(x.t()[:2], i),
}
STRICT = {"check_indices": True, "require_full_compilation": True}


def checks(fast):
    return [node for node in fast.artifact.program.code.graph.nodes if node.target is check_index]


def in_place(fast):
    return sum(out.updates is not None for engine in fast.engines for out in engine.spec.outputs)


@pytest.mark.parametrize("name", WRAPPING | PLAIN)
def test_each_op(name):
    function, x = (WRAPPING | PLAIN)[name], torch.randn(6, 4)
    inputs = [ranged(((3, 6, 8), 4)), torch.tensor([1, 2])]
    fast = compile_model(function, inputs, **STRICT)
    least = -6 if name in WRAPPING else 0
    for bad in (6, least - 1, 2**32 + 2):
        call = x, torch.tensor([1, bad])
        with pytest.raises((IndexError, RuntimeError)):
            function(*call)  # on the CPU, where it does no harm
        where = rf"Index {bad} .* size 6, in aten\.{name.split(',')[0]}.*\.py:\d+"
        with pytest.raises(IndexError, match=where) as caught:
            fast(*on_device(call))
        assert isinstance(caught.value, trtcompile.TrtCompileError)
    assert_matches(fast, function, (x, torch.tensor([5, least])))


def test_what_eager_accepts_passes():
    def function(x, i, labels):
        return x[i + 9], F.cross_entropy(x, labels)

    call = torch.randn(2, 4), torch.zeros(0, dtype=torch.int64), torch.tensor([3, -100])
    check(function, call, **STRICT)


def test_an_index_that_is_surely_valid_is_not_checked():
    def function(x, i):
        rows = torch.arange(x.shape[0], device=x.device)
        found = x[rows, x.argmax(1)], x.gather(1, x.topk(2).indices)
        return *found, x[[0, -1]], x[i % x.shape[0]], x[:, i.clamp(0, 3)]

    call = torch.randn(6, 4), torch.tensor([-9, 9])
    fast = check(function, call, inputs=[ranged(((2, 6, 8), 4)), call[1]], **STRICT)
    assert fast.artifact.program.is_one_engine


def test_an_index_that_is_nearly_valid_is_checked():
    def function(x, i):
        return x[:, torch.arange(x.shape[0], device=x.device)], x[i % 5], x[:, i.clamp(0, 4)]

    inputs = [ranged(((2, 4, 8), 4)), torch.tensor([0])]
    fast = check(function, (torch.randn(4, 4), torch.tensor([3])), inputs=inputs, **STRICT)
    for rows, index in [(5, 0), (4, -1), (4, 5)]:
        with pytest.raises(OutOfRangeError, match="Index 4 is out of range for size 4"):
            fast(*on_device((torch.randn(rows, 4), torch.tensor([index]))))


class Decoder(nn.Module):
    """`positions` makes the first slot from the input `start`, and `pick` reads the result."""

    def __init__(self, positions=lambda start: start, pick=lambda y, ids: y):
        super().__init__()
        self.positions, self.pick, self.embed = positions, pick, nn.Embedding(10, 8)
        self.register_buffer("keys", torch.randn(1, 1, 6, 8))
        self.register_buffer("values", torch.randn(1, 1, 6, 8))

    def forward(self, ids, start):
        new = self.embed(ids)[None, None]
        for cache in (self.keys, self.values):
            slots = torch.arange(ids.shape[0], device=ids.device) + self.positions(start.clone())
            cache.index_copy_(2, slots, new)
        return self.pick((self.keys * self.values).sum((0, 1, 2)), ids)


def step(ids, start):
    return torch.tensor(ids, device=DEVICE), torch.tensor(start, device=DEVICE)


def assert_refused(fast, *calls):
    before = [buffer.clone() for buffer in fast.buffers()]
    for call in calls:
        with pytest.raises(OutOfRangeError, match=r"test_index_checks.py:\d+"):
            fast(*call)
        assert before and all(map(torch.equal, fast.buffers(), before))


BAD_STEPS = [([1, 2], 5), ([1, 2], -1), ([1, 2], 2**32), ([1, 10], 0)]
STEP_INPUTS = [ranged(((1, 2, 4),), dtype=torch.int64), torch.tensor(0)]


@pytest.mark.parametrize(
    ("model", "engines", "caches_in_place", "more"),
    [
        ({}, 1, 2, []),
        ({"positions": torch.abs}, 2, 1, []),
        ({"pick": lambda y, ids: y[ids + 1]}, 1, 2, [([1, 7], 0)]),
        ({"pick": lambda y, ids: y[ids * 2]}, 1, 0, [([1, 4], 0)]),
    ],
    ids=["inputs", "computed start", "later read", "later read by a computed index"],
)
def test_a_refused_call_changes_no_cache(model, engines, caches_in_place, more):
    model = Decoder(**model)
    fast = compile_model(model, STEP_INPUTS, engines=engines, **STRICT)
    assert in_place(fast) == caches_in_place
    bad = [call for call in BAD_STEPS + more if model.positions is not torch.abs or call[1] >= 0]
    assert_refused(fast, *(step(*call) for call in bad))
    assert_matches(fast, model, step([1, 2, 3], 0), step([3], 5))


def test_layers_share_a_check():
    assert len(checks(compile_model(Decoder(), STEP_INPUTS, **STRICT))) == 2


def test_a_refused_call_changes_no_input():
    def function(x, i):
        return x.add_(1)[i * 2]

    fast = check(function, (torch.zeros(4), torch.tensor([1])), **STRICT)
    x, i = on_device((torch.zeros(4), torch.tensor([2])))
    with pytest.raises(OutOfRangeError):
        fast(x, i)
    assert not x.any()


def test_an_op_in_pytorch_never_sees_a_bad_index():
    def function(x, i):
        rows = x[x[:, 0] > 0]
        return x[i * 2].sin(), x.index_select(0, i), rows.index_select(0, i - 1)

    x = torch.tensor([[1.0], [-1], [-1], [-1], [-1]])
    settings = {"engines": None, "fallbacks": None, "torch_executed_ops": ["aten.index_select"]}
    fast = check(function, (x, torch.tensor([1])), check_indices=True, **settings)
    for bad in (-1, 2, 5):
        with pytest.raises(OutOfRangeError):
            fast(*on_device((x, torch.tensor([bad]))))


def test_a_saved_model_still_checks(tmp_path):
    model = Decoder()
    fast = compile_model(model, STEP_INPUTS, **STRICT)
    trtcompile.save(fast, tmp_path / "model.trtc")
    loaded = trtcompile.load(tmp_path / "model.trtc", runtime=RUNTIME)
    if DEVICE.type == "cpu":
        stand_in(loaded.engines[0], fast.engines[0].artifact.evaluate)
    assert_refused(loaded, *(step(*call) for call in BAD_STEPS))
    assert_matches(loaded, model, step([1, 2], 4))


@pytest.mark.filterwarnings("error::trtcompile.TrtCompileWarning")
@pytest.mark.parametrize("full", [False, True])
def test_torch_compile_raises_and_does_not_fall_back(watch, full):
    model, eager = Decoder().to(DEVICE), Decoder().to(DEVICE)
    eager.load_state_dict(model.state_dict())
    fast = lazy(model, check_indices=True, require_full_compilation=full)
    assert_refused(fast, *(step(*call) for call in BAD_STEPS))  # the first of these builds
    watch.check(fast, eager, *step([1, 2], 4))
    assert_close(model.keys, eager.keys)
    assert len(watch.builds) == 1
