"""The C++ reader gives a typed error for every bad file, and trips no sanitizer."""

import collections
import copy
import dataclasses
import io
import json
import lzma
import os
import random
import re

import pytest
import torch
from harness import assert_close, ranged
from native import ROOT, Program, Refused
from torch import nn

import trtcompile
from trtcompile import Input
from trtcompile.artifact.format import container, cpp_support, document, files
from trtcompile.profiles import formula

#: More finds more: run it with a large number after changing the reader.
MUTANTS = int(os.environ.get("TRTCOMPILE_TEST_MUTANTS", "1500"))


class Everything(nn.Module):
    """Has variants, buckets, a buffer, a constant, views, sizes and a written input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3, 2).t())

    def forward(self, x, seen):
        self.total += 1
        seen.neg_()
        y = x * 2 if seen.shape[0] > 2 else x + 1
        return {"y": y, "views": (y.t(), y[:, 1:], y.view(-1)), "n": x.shape[0] // 2}, torch.ones(2)


@pytest.fixture(scope="module")
def saved():
    """A document, its parts and its engines, with short names in place of the plans."""
    x = Input(min_shape=(2, 3), opt_shape=(4, 3), max_shape=(8, 3), buckets={0: [4, 8]})
    artifact = trtcompile.compile(Everything(), [x, ranged(((2, 2, 4),))]).artifact
    numbered = enumerate(artifact.engines)
    artifact = artifact.with_engines(dataclasses.replace(x, plan=b"%d" % i) for i, x in numbered)
    encoded, parts = document.encode(artifact)
    del encoded["report"], encoded["choices"]  # which C++ does not read
    assert len(encoded["variants"]) == 2
    return json.loads(json.dumps(encoded)), parts, artifact.engines


def packed(encoded, parts):
    container.Packed("model", encoded, parts).write_to(file := io.BytesIO())
    return file.getvalue()


def test_bad_files(saved, tmp_path, monkeypatch):
    good, parts, _ = saved
    path = tmp_path / "model.trtc"
    files.write(path, good, parts, external=True)
    (data,) = tmp_path.glob("*.data")
    files.write(other := tmp_path / "other.trtc", good, [*parts, b"more"], external=True)
    (other_data,) = tmp_path.glob("other*.data")
    other_data.write_bytes(data.read_bytes())
    (folder := tmp_path / "alone").mkdir()
    (folder / "model.trtc").write_bytes(path.read_bytes())
    escapes = good | {"data": {"name": "../x.data", "checksum": ""}}
    (escaping := tmp_path / "escaping.trtc").write_bytes(packed(escapes, []))
    old = lzma.decompress((ROOT / "tests/artifact/format_1.trtc.xz").read_bytes())
    needs = cpp_support.needs_torch(files.read_from(io.BytesIO(old), "old")[0])
    assert {"aten::lgamma", "a float64 tensor"} < set(needs)
    older = good | {"versions": {"tensorrt": "TensorRT-RTX 1.6.10.1"}}
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT", 3)
        newer = packed(good, parts)

    with Program("drive_model", "gpu") as cpp:  # the real libraries, of which none needs a GPU
        for given, message in [
            (tmp_path / "absent", "FileError: Cannot read .*: No such file"),
            (tmp_path, "FileError: .* not a regular file"),
            (__file__, "FileError: .* not saved by trtcompile"),
            (data, "FileError: .* is a data file"),
            (folder / "model.trtc", "FileError: .* which is missing"),
            (other, "FileError: .* is not the data file"),
            (escaping, "FileError: .* in the same folder"),
            (path.read_bytes(), "FileError: .* Load it by its path"),
            (newer, "VersionError: .* has format 3"),
            (packed(older, parts), r"VersionError: .* built by TensorRT-RTX 1.6.10.1"),
            (old, f"UnsupportedModel: .* needs PyTorch for {re.escape(', '.join(needs))}. Load"),
        ]:
            with pytest.raises(Refused, match=message):
                cpp("open_bytes" if isinstance(given, bytes) else "open", given)


def test_inspect_lists_the_operators_that_the_library_has():
    source = (ROOT / "runtime_cpp/src/model/program.cpp").read_text()
    assert set(re.findall(r'\{"(aten::[\w.]+)"', source)) == cpp_support.OPS


def test_every_damaged_byte_and_every_truncation_is_noticed(saved):
    good, generator = packed(*saved[:2]), random.Random(0)
    with Program("drive_model", "host", saved[2]) as cpp:
        for at in [*range(40), *generator.sample(range(len(good)), 60), *range(-60, 0)]:
            flipped = bytearray(good)
            flipped[at] ^= 1 << generator.randrange(8)
            for bad in (bytes(flipped), good[:at], good + good[at:]):
                with pytest.raises(Refused, match="::FileError"):
                    cpp("open_bytes", bad)
        cpp("open_bytes", good)


def places(tree, path=()):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield (*path, key), tree[key]
        if isinstance(tree[key], dict | list) and not (key in ("positions", "values") and path[0]):
            yield from places(tree[key], (*path, key))


def mutated(tree, path, value):
    """A copy that shares all but the path. With Ellipsis, the place is left out."""
    tree, (key, *rest) = copy.copy(tree), path
    if value is ... and not rest:
        del tree[key]
    else:
        tree[key] = mutated(tree[key], rest, value) if rest else value
    return tree


def test_nonsense_with_good_checksums_is_refused_or_harmless(saved):
    good, parts, engines = saved
    generator, known = random.Random(0), list(places(good))
    numbers = [-(2**63), -9, -1, 0, 1, 2, 3, 5, 9, 2**31, 2**40, 2**61, 2**63 - 1]
    deep = json.loads('["abs",' * 300 + "1" + "]" * 300)
    wrong = [..., None, 2**70, 0.5, 1e300, {"float": "nan"}, "x\0", [], [[]], {}, [1] * 9, deep]
    outcomes = collections.Counter()
    call = {"x": torch.randn(3, 3), "seen": torch.randn(3)}
    with Program("drive_model", "host", engines) as cpp:
        for count in range(MUTANTS):
            path, old = generator.choice(known)
            alike = [x for _, x in generator.sample(known, 40) if type(x) is type(old)]
            choices = generator.choice(
                [wrong, numbers if type(old) is int else wrong, alike or wrong]
            )
            try:
                cpp("open_bytes", packed(mutated(good, path, generator.choice(choices)), parts))
                cpp("run", **call)
                if "checks" in path or "prepared" in path or count % 50 == 0:
                    cpp("warm_up")
                outcomes["ran"] += 1
            except Refused as error:
                outcomes[str(error).split(": ")[0].removeprefix("trtcompile::")] += 1
    assert outcomes["FileError"] > MUTANTS / 3 and outcomes["ran"] > MUTANTS / 10
    assert {"ProfileError", "TensorRTError", "UnsupportedModel", "Mismatch"} < outcomes.keys()


def test_a_name_that_comes_twice_would_leave_an_input_unbound(saved):
    good, parts, engines = saved
    twice = mutated(good, ("engines", 0, "table", "inputs", 1, "name"), "x")
    with Program("drive_model", "host", engines) as cpp, pytest.raises(Refused, match="one 'x'"):
        cpp("open_bytes", packed(twice, parts))


def test_formulas_mean_what_they_do_in_python(saved):
    good, parts, _ = saved
    steps, generator, expected = [], random.Random(0), []
    operands = [-7, -2, 0, 1, 3, 10, True, -2.5, 0.5, 1.5, 4.0]
    for name, function in formula.OPERATORS.items():
        for arity in (1, 2, 3) * 30:
            args = [generator.choice(operands) for _ in range(arity)]
            try:
                result = function(*args)
            except (ArithmeticError, AssertionError, TypeError, ValueError):
                continue
            if not isinstance(result, complex) and (name != "round" or arity == 1):
                steps.append({"kind": "function", "name": name, "args": args})
                expected.append(float(result))
    assert {step["name"] for step in steps} >= formula.OPERATORS.keys() - {"where"}
    values = [{"value": i} for i in range(len(steps))]
    program = {
        "table": {"profiles": [None], "inputs": [], "conditions": []},
        "program": {"inputs": 0, "steps": steps, "output": values},
        "signature": {"output": {"kind": "list", "children": [None] * len(steps)}},
    }
    empty = dict.fromkeys(("variants", "engines", "state", "mutated_inputs"), ())
    with Program("drive_model", "host") as cpp:
        cpp("open_bytes", packed(good | program | empty, parts))
        _, *actual = map(float, cpp("run").values())
    assert_close(actual, [round(x, 6) for x in expected])
