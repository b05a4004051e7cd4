"""Compiling leaves the model as it was, and traces it rightly however it refers to itself."""

import copy
import functools
import threading
import types
import weakref

import pytest
import torch
from harness import DEVICE, RUNTIME, assert_close, assert_matches, compile_model, on_device, ranged
from torch import nn

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.frontend.replica import replica

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attribute")

#: It holds size 1, at which `compile` also runs the model eagerly.
ROWS = ranged(((1, 3, 6), 4))
CALLS = [(torch.randn(rows, 4),) for rows in (1, 5)]
GLOBAL = {}


class Mode:
    pass


DOUBLE = Mode()


class Model(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.linear, self.step = nn.Linear(4, 4), step

    def forward(self, x):
        return self.step(self, self.linear(x))


class Cache:
    def __init__(self):
        self.entries, self.lock = [], threading.Lock()


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_that_forward_stores_stays_in_the_model(fails):
    def step(self, y):
        self.last = self.linear.last = self.space.last = self.table["last"] = y
        self.filled = y
        self.history[0].append(y)
        self.cache.entries.append(y)
        self.seen.add(y.ndim)
        self.plain.add_(1)
        self.count.add_(1)
        return y.tolist()[0][0].missing if fails else y + self.plain + self.count

    model, hooked = Model(step).to(DEVICE), []
    model.space, model.cache = types.SimpleNamespace(), Cache()
    model.table, model.history, model.seen = {}, ([],), set()
    model.register_buffer("filled", None)
    model.plain, model.count = on_device(torch.zeros(1)), nn.Buffer(on_device(torch.zeros(1)))
    model.linear.register_forward_hook(lambda *args: hooked.append(args[2]))
    if fails:
        with pytest.raises(TrtCompileError, match="could not trace"):
            compile_model(model, [ROWS])
    else:
        fast, x = compile_model(model, [ROWS], verify=True), on_device(torch.randn(2, 4))
        for calls in (1, 2):
            assert_close(fast(x), nn.functional.linear(x, *model.linear.parameters()) + 2 * calls)
    assert not hasattr(model, "last") and not hasattr(model.linear, "last")
    assert not (vars(model.space) or model.table or model.history[0] or model.cache.entries)
    assert not (model.seen or hooked or model.plain.item() or model.count.item())
    assert model.filled is None


def test_the_model_keeps_its_own_tensors_at_every_moment():
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunction():
                seen.add(snapshot())
            return func(*args, **(kwargs or {}))

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.norm = nn.GRU(4, 4), nn.BatchNorm1d(4)
            self.again = self.norm

        def forward(self, x):
            with Watch():
                x = x + 1
            return self.again(self.norm(self.rnn(x)[0])).relu()

    def snapshot():
        held = [*model.parameters(), *model.buffers(), *model.rnn._flat_weights]
        return tuple((id(x), x.untyped_storage()._cdata) for x in held)

    model = Recurrent().eval().to(DEVICE)
    before, seen = snapshot(), set()
    # Not through the harness, whose `to` gives a GRU new storage on a GPU.
    fast = trtcompile.compile(model, [ROWS], runtime=RUNTIME)
    assert fast.engines and not fast.report.repairs
    assert seen == {before} and snapshot() == before
    assert_matches(fast, model, *CALLS)


def through_closure(model):
    return lambda: model.linear.saved


def through_default(model):
    return lambda linear=model.linear: linear.saved


def through_method(model):
    return types.MethodType(lambda self: self.saved, model.linear)


def through_partial(model):
    return functools.partial(lambda *, linear: linear.saved, linear=model.linear)


def through_weak_reference(model):
    reference = weakref.ref(model.linear)
    return lambda: reference().saved


def through_list(model):
    outputs = []
    append = outputs.append
    model.linear.register_forward_hook(lambda *args: append(args[2]))
    return outputs.pop


@pytest.mark.parametrize(
    "reader",
    [
        *(through_closure, through_default, through_method),
        *(through_partial, through_weak_reference, through_list),
    ],
)
def test_functions_that_the_model_holds_see_the_traced_call(reader):
    model = Model(lambda self, y: self.read().sin() * y).to(DEVICE)
    model.linear.register_forward_hook(lambda linear, _, y: setattr(linear, "saved", y))
    model.read = reader(model)
    fast = compile_model(model, [ROWS])
    assert not hasattr(model.linear, "saved")
    assert_matches(fast, model.forward, *CALLS)


def test_what_the_code_names_as_a_global_keeps_its_identity():
    def step(self, y):
        GLOBAL["last"] = y
        return self.table["last"] * (2 if self.mode is DOUBLE else 3)

    GLOBAL.clear()
    model = Model(step).to(DEVICE)
    model.table, model.mode = GLOBAL, DOUBLE
    fast = compile_model(model, [ROWS])
    assert not GLOBAL
    assert_matches(fast, model.forward, *CALLS)


def test_a_model_that_its_class_refers_to_is_put_back():
    class Closed(nn.Module):
        def forward(self, x):
            model.last = x + model.count.add_(1)
            return self.last * 2

    model = Closed()
    count = model.count = nn.Buffer(on_device(torch.zeros(1)))
    fast = compile_model(model, [ROWS])
    assert model.count is count and not count.item() and not hasattr(model, "last")
    assert_close(fast(x := on_device(torch.randn(2, 4))), model(x))


def test_no_fake_tensor_stays_in_a_cache_of_the_class_or_the_file():
    class Cached(nn.Module):
        ramps = {}  # noqa: RUF012

        def forward(self, x):
            ramp = self.ramps.setdefault("ramp", torch.arange(4, device=x.device))
            return x * ramp + GLOBAL.setdefault("pair", (ramp * 2, None))[0]

    GLOBAL.clear()
    fast = compile_model(Cached(), [ROWS])
    assert all(
        type(x) is torch.Tensor for x in (*Cached.ramps.values(), *GLOBAL.get("pair", ())[:1])
    )
    assert_matches(fast, Cached(), *CALLS)


@pytest.mark.parametrize("rows", [ROWS, ranged((5, 4))], ids=["ranged", "fixed"])
def test_a_buffer_that_starts_as_none_is_not_taken_for_another_tensor(rows):
    def step(self, y):
        if self.ramp is None:
            self.ramp = torch.linspace(-1, 1, 4, device=y.device)
        self.total = self.total + y.sum(0)
        return y * self.ramp + self.total

    model = Model(step)
    model.register_buffer("ramp", None)
    model.register_buffer("total", torch.zeros(4))
    assert_matches(compile_model(model, [rows]), model, CALLS[1], CALLS[1])


def test_a_replica_shares_the_weights_and_their_ties():
    model = nn.Sequential(first := nn.Linear(4, 4), first, copy.deepcopy(first))
    with replica(model) as copied:
        assert copied[0] is copied[1] and copied[0] is not first
        assert list(map(id, copied.parameters())) == list(map(id, model.parameters()))
