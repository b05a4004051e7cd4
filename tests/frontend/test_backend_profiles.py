"""Profiles under torch.compile: declared, marked, grown and pinned."""

import functools
import logging
import random
import threading

import pytest
import torch
from backend_harness import ROWS, Net, lazy, rows
from harness import DEVICE, RUNTIME, ranged
from torch import nn

import trtcompile
from trtcompile import Input, ProfileError, TrtCompileError, optimization_profile

pytestmark = pytest.mark.filterwarnings("error::trtcompile.TrtCompileWarning")

SHORT, LONG = (2, 4, 16), (8, 32, 64)  # ROWS, without the size that Dynamo sets apart


@pytest.mark.parametrize("first", [1, 40])
def test_one_axis_costs_a_build_for_each_of_three_graphs(watch, first):
    model, draw = Net(), random.Random(first)
    fast = lazy(model, inputs=[ROWS])
    for n in [first, *(draw.choice([1, draw.randint(1, 64)]) for _ in range(199))]:
        watch.check(fast, model, rows(n))
    assert len(watch.builds) == watch.graphs <= 3


def test_two_axes_cost_a_build_for_each_of_six_graphs(watch):
    model, draw = Net(), random.Random(0)
    fast = lazy(model, inputs=[ranged(((1, 1, 4), (1, 2, 3), 4), ((1, 2, 4), (4, 6, 8), 4))])
    for _ in range(200):
        watch.check(fast, model, rows(draw.randint(1, 4), draw.randint(1, 8)))
    assert len(watch.builds) == watch.graphs <= 6


def test_a_size_that_the_profiles_leave_one_value(watch):
    def model(x, y):
        return y * x.shape[0] + 1

    fast = lazy(model, inputs=[ranged((1, 4), (3, 4)), None])
    for n in (1, 3):
        watch.check(fast, model, rows(n), rows(2))


def test_each_side_of_a_branch_gets_its_own_part_of_the_profiles(watch):
    def model(x):
        return x.sin() if x.shape[0] > 20 else x.cos()

    fast = lazy(model, inputs=[ROWS], dynamic=True)
    for n, expected in [(30, (21, 32, 64)), (5, SHORT), (20, (8, 20, 20)), (21, (21, 32, 64))]:
        watch.check(fast, model, rows(n))
        assert watch.rows == expected
    assert len(watch.builds) == 2


def test_ranges_end_on_sizes_that_the_graph_takes(watch):
    def model(x):
        return x.view(-1, 3, 4).sum(1)

    fast = lazy(model, inputs=[ROWS], dynamic=True)
    for n in (12, 63, 6):
        watch.check(fast, model, rows(n))
    assert len(watch.builds) == 1


def test_arguments_are_found_however_dynamo_passes_them(watch):
    def passes_through(forward):
        @functools.wraps(forward)
        def wrapper(*args, **kwargs):
            return forward(*args, **kwargs)

        return wrapper

    class Model(nn.Module):
        @passes_through
        def forward(self, unused, ruler, nested, *, bias, absent=None):
            return (bias.sum(0) + nested["a"][1]) * ruler.shape[0]

    model, small = Model(), ranged(((2, 3, 5), 4), ((2, 3, 5), 4))
    wide = Input(min_shape=(2, 4), opt_shape=(3, 4), max_shape=(99, 4))
    long = ranged(((2, 4, 16), 4), ((8, 32, 64), 4))
    fast = lazy(
        model,
        inputs=[small, wide, {"a": [None, long]}],
        kwarg_inputs={"bias": small, "absent": small},
        dynamic=True,
    )
    watch.check(fast, model, rows(2), rows(7), {"a": [None, rows(9)]}, bias=rows(3))
    watch.check(fast, model, rows(2), rows(99), {"a": [None, rows(64)]}, bias=rows(5))
    assert len(watch.builds) == 1
    with pytest.raises(ProfileError, match=r"input 'ruler' has shape \(100, 4\)"):
        fast(rows(2), bias=rows(3), nested={"a": [None, rows(9)]}, ruler=rows(100))


def test_a_shape_outside_the_profiles_raises_as_it_does_ahead_of_time(watch):
    model = Net()
    with pytest.raises(ProfileError) as expected:
        trtcompile.compile(model, [ROWS], runtime=RUNTIME, dryrun=True)(rows(65))
    fast = lazy(model, inputs=[ROWS])
    for _ in range(2):  # before any engine exists, and after
        with pytest.raises(ProfileError) as raised:
            fast(rows(65))
        assert str(raised.value) == str(expected.value)
        watch.check(fast, model, rows(5))
    assert len(watch.builds) == 1


def test_lengths_up_to_512_take_five_builds(watch, caplog):
    model = Net()
    fast = lazy(model)
    with caplog.at_level(logging.WARNING, "trtcompile"):
        for n in range(1, 513):
            watch.check(fast, model, rows(n))
    assert len(watch.builds) == 5
    assert caplog.text.count("with wider ranges") == len(watch.builds) - watch.graphs > 0


def test_mark_dynamic_bounds_are_the_range(watch):
    model, x = Net(), rows(5)
    torch._dynamo.mark_dynamic(x, 0, min=3, max=300)
    fast = lazy(model)
    for given in (x, rows(300), rows(3)):
        watch.check(fast, model, given)
        assert watch.rows == (3, 5, 300)
    assert len(watch.builds) == 1


def test_python_breaks_split_the_model_into_engines(watch):
    class Model(Net):
        def forward(self, x):
            y = torch.cat([self.linear(x), x])
            return y.sin() if y[0, 0] > -100 else y.cos()

    model = Model()
    fast = lazy(model, inputs=[ROWS], dynamic=True)
    with optimization_profile(fast, "long"):
        for n in (8, 64, 9):  # what follows the break has 128 rows, more than any profile
            watch.check(fast, model, rows(n))
            assert len(watch.runs) == 2
            assert watch.runs[0][0][0] == LONG


def test_a_graph_may_serve_a_declared_input_and_then_another_tensor(watch):
    def step(x):
        y = torch.cat([x, x]).sin()
        torch._dynamo.graph_break()
        return y

    def model(x):
        return step(step(x))

    fast = lazy(model, inputs=[ROWS], dynamic=True)
    for n in (5, 64):
        watch.check(fast, model, rows(n))
        assert len(watch.runs) == 2


def _in_place(model, **options):
    model.compile(backend="trtcompile", dynamic=True, options=options)
    return model


@pytest.mark.parametrize(
    "compiled",
    [
        lambda model, **options: lazy(model, dynamic=True, **options),
        lambda model, **options: lazy(model.forward, dynamic=True, **options),
        lambda model, **options: nn.Sequential(lazy(model, dynamic=True, **options)),
        lambda model, **options: lazy(nn.Sequential(model), dynamic=True, **options),
        _in_place,
    ],
    ids=["module", "function", "inside a module", "torch's own module", "Module.compile"],
)
def test_a_pin_holds_from_the_first_call_and_recompiles_nothing(watch, compiled):
    model = Net()
    fast = compiled(model, inputs=[ROWS], min_block_size=1, runtime=RUNTIME)
    with optimization_profile(fast, "long"):
        watch.check(fast, model.forward, rows(10))
        assert watch.rows == LONG
        with optimization_profile(fast, "auto"):
            watch.check(fast, model.forward, rows(10))
            assert watch.rows == SHORT
        with pytest.raises(ProfileError, match=r"outside the pinned profile 1 \('long'\)"):
            fast(rows(5))
    watch.check(fast, model.forward, rows(5))
    assert watch.graphs == len(watch.builds) == 1


def test_pins_are_per_object_and_per_thread(watch):
    model = Net()
    pinned, free = (lazy(model, inputs=[ROWS], dynamic=True) for _ in range(2))
    with optimization_profile(pinned, 1):
        for fast, expected in [(pinned, LONG), (free, SHORT)]:
            watch.check(fast, model, rows(10))
            assert watch.rows == expected
        watch.runs.clear()
        thread = threading.Thread(target=torch.no_grad()(pinned), args=(rows(10),))
        thread.start()
        thread.join()
        assert watch.rows == SHORT
    assert watch.graphs == len(watch.builds) == 1


def test_pins_reach_graphs_that_serve_only_some_profiles(watch):
    model = Net()
    fast = lazy(model, inputs=[ranged((1, 4), ((2, 4, 16), 4), ((8, 32, 64), 4))])
    for n, fitting, other in [(1, 0, 1), (10, 2, 0)]:
        with optimization_profile(fast, fitting):
            watch.check(fast, model, rows(n))
        with optimization_profile(fast, other), pytest.raises(ProfileError, match="pinned"):
            fast(rows(n))
    assert watch.rows == LONG


def test_without_selection_the_first_profile_serves(watch):
    model = Net()
    fast = lazy(model, inputs=[ROWS], auto_select_profiles=False, dynamic=True)
    with pytest.raises(ProfileError, match="pinned profile 0"):
        fast(rows(40))
    with optimization_profile(fast, "auto"):
        watch.check(fast, model, rows(40))


def test_only_known_profiles_of_this_backend_can_be_pinned():
    with (
        pytest.raises(ProfileError, match="no profile 'huge'"),
        optimization_profile(lazy(Net(), inputs=[ROWS]), "huge"),
    ):
        pass
    with (
        pytest.raises(ProfileError, match="nothing compiled by trtcompile"),
        optimization_profile(torch.compile(Net(), backend="eager"), 0),
    ):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": [torch.ones(2, 4)]}, "cannot hold tensors"),
        ({"inputs": [ROWS, ROWS]}, "do not fit the parameters"),
        ({"kwarg_inputs": {"y": ROWS}}, "do not fit the parameters"),
        ({"inputs": [Input((2, 4), dtype=torch.int64)]}, "has dtype torch.float32"),
        ({"inputs": [Input((2, 4, 1))]}, "rank 3"),
        ({"cuda_graph": False}, "Did you mean 'cuda_graphs'"),
    ],
)
def test_bad_options_are_not_wrapped_by_dynamo(watch, options, message):
    with pytest.raises(TrtCompileError, match=message):
        lazy(Net(), **options)(torch.ones(2, 4, device=DEVICE))
