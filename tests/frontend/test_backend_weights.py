"""Weights are frozen into engines, yet calls under torch.compile follow the model's own."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from backend_harness import Net, lazy, rows
from harness import DEVICE, assert_close
from torch import nn

import trtcompile

pytestmark = pytest.mark.filterwarnings("error::trtcompile.TrtCompileWarning")


def test_instances_share_a_graph_but_not_an_engine(watch):
    models = [Net(), Net(), Net()]
    models[2].linear.weight = models[0].linear.weight
    for model in models * 2:
        watch.check(lazy(model), model, rows(3))
        assert len(watch.runs[-1]) == 1, "the weights are not inputs of the engine"
    assert (watch.graphs, len(watch.builds)) == (1, 3)


def test_recorded_edits_rebuild(watch):
    model = Net()
    fast = lazy(model)
    edits = [
        lambda: None,
        lambda: model.load_state_dict(Net().state_dict()),
        lambda: model.load_state_dict(Net().state_dict(), assign=True),
        lambda: model.linear.bias.add_(1),
        lambda: setattr(model.linear.bias, "data", rows()),
    ]
    for count, edit in enumerate(edits, 1):
        edit()
        for _ in range(2):
            watch.check(fast, model, rows(3))
        assert (len(watch.builds), len(watch.runs[-1])) == (count, 1)


def test_refresh_picks_up_unrecorded_edits_of_one_module_or_all(watch):
    models = edited, other = Net(), Net()
    for model in models:
        watch.check(lazy(model), model, rows(3))
    for argument, builds in [((lazy(edited),), 3), ((), 5)]:
        edited.shift.data.add_(1)
        trtcompile.refresh(*argument)
        for model in (edited, other):
            watch.check(lazy(model), model, rows(3))
        assert len(watch.builds) == builds
    with pytest.raises(trtcompile.TrtCompileError, match="takes a module"):
        trtcompile.refresh(edited.shift)


def test_a_model_made_under_inference_mode(watch):
    with torch.inference_mode():
        model = Net()
        fast = lazy(model)
        watch.check(fast, model, rows(3))
        model.shift.add_(1)
        watch.check(fast, model, rows(3))
        model.linear.bias.add_(1)
        trtcompile.refresh(model)
        watch.check(fast, model, rows(3))
    assert len(watch.builds) == 2


def test_a_dead_model_takes_its_engines_along(watch):
    model = Net()
    watch.check(lazy(model), model, rows(3))
    weight = weakref.ref(model.linear.weight.untyped_storage())
    del model
    gc.collect()
    gc.collect()  # the first frees the weights, and only that releases the engines
    assert weight() is None
    assert watch.builds[0]() is None


@pytest.mark.parametrize("in_place", [True, False])
def test_a_buffer_that_keeps_changing_stops_causing_builds(watch, in_place):
    model = Net()
    fast = lazy(model)
    for _ in range(5):
        watch.check(fast, model, rows(3))
        model.shift = model.shift.add_(1) if in_place else model.shift + 1
    assert len(watch.builds) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_graph_writes_a_buffer_that_another_reads(watch, mode):
    class Model(Net):
        def forward(self, x, write):
            if write:
                self.shift.add_(x.sum(0))
            return super().forward(x)

    model = Model()
    eager, fast = copy.deepcopy(model), lazy(model)
    with mode():
        for write in (False, True, False, True, True, False):
            watch.check(fast, eager, rows(3), write)
            assert_close(model.shift, eager.shift)
    assert len(watch.builds) == 3


def test_batch_norm_updates_the_models_own_statistics(watch):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(DEVICE)
    eager, fast = copy.deepcopy(model), lazy(model)
    warnings.filterwarnings("ignore", "The model is in training mode")
    for training in (False, True, True, False):
        watch.check(fast.train(training), eager.train(training), rows(5))
        assert_close(model.state_dict(), eager.state_dict())
    for module in (model, eager):  # also when PyTorch updates them, and records nothing
        module.train()(torch.arange(8.0, device=DEVICE).view(2, 4))
    watch.check(fast.eval(), eager.eval(), rows(5))


def test_a_model_that_is_converted_after_its_first_call(watch):
    model = nn.Sequential(nn.Embedding(5, 4), nn.ReLU()).to(DEVICE)
    fast = lazy(model)
    for dtype in (torch.float32, torch.float16):
        watch.check(fast, model.to(dtype), torch.arange(5, device=DEVICE))


def test_with_refittable_an_edit_is_a_refit(watch):
    model = Net()
    fast = lazy(model, refittable=True)
    for edit in (
        lambda: None,
        lambda: model.load_state_dict(Net().state_dict()),
        lambda: model.load_state_dict(Net().state_dict(), assign=True),
        lambda: setattr(model.linear.bias, "data", rows()),
        lambda: (model.linear.bias.data.add_(1), trtcompile.refresh(model)),
    ):
        edit()
        watch.check(fast, model, rows(3))
        assert (len(watch.builds), len(watch.runs[-1])) == (1, 1)
    other = Net()
    for each in (other, model, other):
        watch.check(lazy(each, refittable=True), each, rows(3))
    assert len(watch.builds) == 2
    del other, each
    gc.collect()
    gc.collect()
    assert watch.builds[1]() is None


def test_weights_that_cannot_be_refitted_are_built(watch, caplog):
    model = nn.Sequential(nn.Linear(4, 4)).to(DEVICE)
    fast = lazy(model, refittable=True, precision=torch.float16)
    fast(rows(3))
    model[0].weight.mul_(1e6)  # beyond float16, so the matmul must stay in float32
    watch.check(fast, model, rows(3))
    assert len(watch.builds) == 2 and "Cannot refit" in caplog.text
