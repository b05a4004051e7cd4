"""The advisor's profiles cover the traffic, and sit where it is."""

import itertools
import random

import pytest
import torch
from harness import assert_close, compile_model, on_device
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trtcompile import Input, ProfileAdvisor, ProfileError
from trtcompile.frontend.declaration import Declaration


def advised(shapes, limit):
    advisor = ProfileAdvisor()
    for shape in shapes:
        advisor.record(torch.empty(shape, device="meta"))
    return advisor.suggest(limit)[0][0]


class Masked(nn.Module):
    def forward(self, x, *, extra, scale):
        return (x * extra["mask"][..., None]).sum(1) * scale


def test_two_clusters_give_two_profiles_that_compile():
    def call(batch, length):
        extra = {"mask": torch.rand(batch, length)}
        return on_device(((torch.randn(batch, length, 4),), {"extra": extra, "scale": 2}))

    draw, advisor = random.Random(0).randint, ProfileAdvisor()
    short = [(1, draw(8, 24)) for _ in range(60)] + [(1, 12)] * 100
    long = [(draw(4, 8), draw(200, 256)) for _ in range(6)]
    for args, kwargs in (call(*sizes) for sizes in long + short):
        advisor.record(*args, **kwargs)
    inputs, kwarg_inputs = advisor.suggest(max_profiles=2)
    busy, rare = inputs[0].profiles
    assert busy["opt_shape"] == (1, 12, 4) and rare["opt_shape"][:2] in long
    fast = compile_model(Masked(), inputs, kwarg_inputs=kwarg_inputs)
    for profile, cluster in enumerate((short, long)):
        for args, kwargs in (call(*sizes) for sizes in sorted(set(cluster))[::3]):
            assert_close(fast(*args, **kwargs), Masked()(*args, **kwargs))
            assert fast.engines[0].active_profile_index == profile


@given(st.lists(st.tuples(*[st.integers(0, 300)] * 2), min_size=1, max_size=30), st.integers(1, 5))
def test_each_call_fits_exactly_one_profile(shapes, limit):
    declared = advised(shapes, limit)
    table = Declaration.of(["x"], {}, [declared], {}).table()
    assert len(table.names) <= limit
    assert all(profile["opt_shape"] in shapes for profile in declared.profiles)
    for shape in shapes:
        assert sum(table.holds([shape], p) for p in range(len(table.names))) == 1


def test_spends_no_profile_on_a_small_difference():
    assert len(advised([(n,) for n in range(100, 130)], 4).profiles) == 1
    assert advised([(), ()], 2).profiles[0]["opt_shape"] == ()


def test_a_rare_regime_keeps_its_profile():
    shapes = [(n,) for n in range(8, 33)] * 100 + [(500,), (512,), (480,)]
    assert [p["max_shape"] for p in advised(shapes, 2).profiles] == [(32,), (512,)]


def test_refuses_calls_that_cannot_share_a_model():
    advisor, x = ProfileAdvisor(), torch.ones(2)
    with pytest.raises(ProfileError, match="No call"):
        advisor.suggest()
    with pytest.raises(ProfileError, match=r"args\[0\] is a object"):
        advisor.record(object())
    advisor.record(x, a=1, b=x)
    advisor.record(x, b=x, a=1)
    for args, kwargs, message in [
        ((x.int(),), {"a": 1, "b": x}, "int32 tensor of rank 1, but was a torch.float32"),
        ((x,), {"a": 2, "b": x}, r"kwargs\['a'\] is 2, but was 1"),
        ((x, x), {"a": 1, "b": x}, "arranged differently"),
        ((x,), {"a": 1}, "arranged differently"),
    ]:
        with pytest.raises(ProfileError, match=message):
            advisor.record(*args, **kwargs)
    with pytest.raises(ProfileError, match="max_profiles"):
        advisor.suggest(0)
    assert advisor.suggest()[1]["a"] == 1


def test_buckets_for_text_traffic_waste_what_they_say():
    draw, advisor = random.Random(0), ProfileAdvisor()
    lengths = (min(max(int(draw.lognormvariate(3, 0.7)), 4), 96) for _ in range(40))
    calls = [(torch.randn(draw.choice([1, 1, 2, 3, 4]), length),) * 2 for length in lengths]
    for x, y in calls:
        advisor.record(x, y, 2)
    inputs, _, waste = advisor.suggest_buckets(6)
    fast = compile_model(lambda x, y, n: x * y * n, inputs, verify=False)
    for call in on_device(calls):
        assert_close(fast(*call, 2), call[0] * call[1] * 2)
    stats = fast.serving_stats()
    assert len(fast.engines[0].spec.fixed) <= 6 and inputs[0] == inputs[1]
    padding = stats["padding_elements"]
    assert waste == pytest.approx(padding / (padding + stats["input_elements"]))
    assert advisor.suggest_buckets(16)[2] < waste < advisor.suggest_buckets(2)[2]


@pytest.mark.parametrize("seed", range(10))
def test_no_other_buckets_of_one_axis_waste_less(seed):
    sizes, advisor = random.Random(seed).choices(range(8, 80, 8), k=30), ProfileAdvisor()
    for size in sizes:
        advisor.record(torch.empty(size, 3))

    def waste(buckets):
        return 1 - sum(sizes) / sum(min(n for n in buckets if n >= size) for size in sizes)

    best = min(waste((*pair, max(sizes))) for pair in itertools.combinations(set(sizes), 2))
    assert advisor.suggest_buckets(3)[2] == pytest.approx(best)


def test_traffic_of_one_shape_needs_no_buckets():
    (advisor := ProfileAdvisor()).record(torch.empty(2, 3), torch.empty(()))
    assert advisor.suggest_buckets() == ([Input((2, 3)), Input(())], {}, 0)
    with pytest.raises(ProfileError, match=r"in 1\.\.64, not 100"):
        advisor.suggest_buckets(100)
