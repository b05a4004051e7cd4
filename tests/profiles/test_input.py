"""Declaring inputs, and the errors for each way to get it wrong."""

import pytest
import torch
from harness import Function, compile_model, ranged

import trtcompile
from trtcompile import Input, ProfileError

WIDE = {"min_shape": (0, 4), "opt_shape": (2, 4), "max_shape": (8, 4)}


def test_profiles_read_back_in_full():
    declared = Input(profiles=[{"name": "one", "shape": [1, 4]}, WIDE], dtype=torch.int64)
    one = {"name": "one", "min_shape": (1, 4), "opt_shape": (1, 4), "max_shape": (1, 4)}
    assert declared.profiles == [one, WIDE]
    assert declared == Input(profiles=declared.profiles, dtype=torch.int64)
    assert Input(**WIDE).profiles is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "none of them"),
        ({"shape": (1,), **WIDE}, "either shape, or all"),
        ({"min_shape": (1,)}, "it has min_shape"),
        ({"shape": (1,), "profiles": [WIDE]}, "both profiles and shape"),
        ({"shape": (-1, 4)}, "axis 0: a size is an integer of 0 or more, not -1"),
        ({"shape": (2, 1.5)}, "axis 1"),
        ({"shape": 3}, "must be a tuple"),
        ({"shape": (3,), "dtype": "float"}, "torch.dtype"),
        ({"profiles": []}, "non-empty list"),
        ({"profiles": [(1, 4)]}, "profile 0 must be a dict"),
        ({"profiles": [WIDE | {"nmae": "a"}]}, "nmae"),
        ({"profiles": [WIDE | {"name": "auto"}]}, "cannot be named 'auto'"),
        ({"profiles": [WIDE | {"name": "a"}] * 2}, "profile 1 cannot be named 'a'"),
        ({"profiles": [WIDE, {"shape": (1,)}]}, "profile 1 has rank 1"),
        ({"profiles": [WIDE | {"max_shape": (8,)}]}, "differ in rank"),
        ({"profiles": [WIDE | {"name": "a", "opt_shape": (9, 4)}]}, r"0 \('a'\), axis 0.*0, 9, 8"),
    ],
)
def test_a_malformed_input_is_refused(arguments, message):
    with pytest.raises(ProfileError, match=message):
        Input(**arguments)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (Input(profiles=[WIDE]), "'args_0' has 2 profiles, but input 'args_1' has 1"),
        (Input(profiles=[WIDE, WIDE | {"name": "b"}]), r"profile 1, but .* profile 1 \('b'\)"),
        (ranged(((0, 2, 8), 4), ((0, 2, 9), 4)), "'args_1', profile 1, axis 0 has .* max 9"),
        (ranged(((0, 2, 8), 4), ((0, 3, 8), 4)), "'args_1', profile 1, axis 0 has min 0, opt 3"),
        (Input((2, 4)), "'args_0', profile 0, axis 0 .* fixes it at 2"),
    ],
)
def test_inputs_must_agree(second, message):
    with pytest.raises(ProfileError, match=message):
        trtcompile.compile(Function(torch.add), [Input(profiles=[WIDE, WIDE]), second])


def test_an_input_without_profiles_keeps_its_range_in_each():
    inputs = [ranged((1, 4), ((2, 3, 4), 4)), Input(**WIDE)]
    (engine,) = compile_model(lambda a, b: torch.cat([a, b]), inputs).engines
    assert engine.profile_table.inputs[1].ranges == (((0, 2, 8), (4, 4, 4)),) * 2
