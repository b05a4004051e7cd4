"""Several compilations serve one model, and every public index speaks of its declared profiles."""

import pytest
import torch
from harness import DEVICE, compile_model, ranged
from torch import nn

from trtcompile import Input, ProfileError, TrtCompileError, optimization_profile
from trtcompile.artifact.variants import Part, joined
from trtcompile.runtime.module import CompiledModule


class Adds(nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x + self.amount


@pytest.fixture(scope="module")
def whole():
    """The amount that it adds tells which variant ran."""
    small = {"name": "small", "min_shape": (1,), "opt_shape": (2,), "max_shape": (8,)}
    large = {"name": "large", "min_shape": (4,), "opt_shape": (9,), "max_shape": (16,)}
    general = compile_model(Adds(0), [Input(profiles=[small, large])])
    parts = [
        Part(compile_model(Adds(1), [Input((9,))]).artifact, (1,), "One for nine."),
        Part(compile_model(Adds(2), [ranged(((3, 4, 5),))]).artifact, (0,), "One for few."),
        Part(general.artifact, (0, 1)),
    ]
    return CompiledModule(joined(general.profile_table, parts), general.placement)


def served(module, *sizes):
    return [int(module(torch.zeros(size, device=DEVICE))[0]) for size in sizes]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_the_first_variant_that_takes_a_call_serves_it(whole, reload, is_loaded):
    module = reload(whole) if is_loaded else whole
    before = module.calls.item()
    assert served(module, 1, 4, 6, 9, 10) == [0, 2, 0, 1, 0]
    with optimization_profile(module, "large"):
        assert served(module, 4, 9) == [0, 1]
    assert module.calls.item() == before + 7
    assert [x.spec.name for x in module.engines] == [x.name for x in module.report.engines]
    assert "One for nine.\nOne for few." in str(module.report)
    module.warmup()
    with pytest.raises(ProfileError, match="fits no profile"):
        served(module, 17)


def test_engines_speak_of_the_declared_profiles(whole):
    assert [x.num_optimization_profiles for x in whole.engines] == [2, 2, 2]
    served(whole, 9, 4, 12)
    assert [x.active_profile_index for x in whole.engines] == [1, 0, 1]
    for engine in whole.engines:
        engine.set_active_profile(1)
    assert served(whole, 4, 9) == [0, 1]
    for engine in whole.engines:
        engine.auto_select_profiles = True


def test_variants_return_the_same_structure(whole):
    other = compile_model(lambda x: (x + 1, x + 2), [Input((9,))]).artifact
    with pytest.raises(TrtCompileError, match="another structure"):
        joined(whole.profile_table, [Part(other, (1,)), Part(whole.artifact, (0, 1))])
