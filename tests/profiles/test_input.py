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


def test_shape_and_example_tensor():
    assert Input([2, 3], name="x").shape == (2, 3)
    ids = Input(min_shape=(1,), opt_shape=(2,), max_shape=(4,), dtype=torch.int32)
    assert ids.shape == {"min_shape": (1,), "opt_shape": (2,), "max_shape": (4,)}
    assert (ids.example_tensor().shape, ids.example_tensor().dtype) == ((2,), torch.int32)
    assert ids.example_tensor("max_shape").shape == (4,)
    with pytest.raises(ProfileError, match="not 'max'"):
        ids.example_tensor("max")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"multiple_of": 8}, "must be a dict"),
        ({"multiple_of": {1: 2}}, "has rank 1"),
        ({"multiple_of": {0: 0}}, "1 or more"),
        ({"multiple_of": {0: 8}}, "12 is not a multiple of 8. Write 8 or 16"),
        ({"multiple_of": {0: 4}, "buckets": {0: [10, 16]}}, "10 is not a multiple"),
        ({"shared_dims": {0: "a", -1: "b"}}, "twice"),
        ({"shared_dims": {0: 1}}, "a label is a string"),
        ({"name": 1}, "must be a string"),
    ],
)
def test_bad_steps_labels_and_names(keywords, message):
    with pytest.raises(ProfileError, match=message):
        Input(min_shape=(8,), opt_shape=(12,), max_shape=(16,), **keywords)
