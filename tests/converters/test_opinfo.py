"""Every entry of PyTorch's OpInfo database matches eager, in one engine or for a listed reason.

TRTCOMPILE_OPINFO chooses the entries: `all`, the `listed` exceptions, names with commas, or by
default a sample, which the number in TRTCOMPILE_OPINFO_SEED varies.
TRTCOMPILE_OPINFO_DEPTH multiplies the number of samples for each.
"""

import itertools
import os
import random
import warnings

import opinfo_exceptions as exceptions
import pytest
import torch
from harness import DEVICE, RUNTIME, assert_close, on_device
from opinfo_samples import FLOATS, Model, draw, dtypes_of, op_db, ranges, shrinkable
from torch.utils import _pytree as pytree

import trtcompile

DEPTH = int(os.environ.get("TRTCOMPILE_OPINFO_DEPTH", "1"))
SEED = os.environ.get("TRTCOMPILE_OPINFO_SEED", "")
UNUSED = torch.zeros(1, device=DEVICE)
ENTRIES = {op.full_name.replace("nn.functional.", "F."): op for op in op_db if dtypes_of(op)}

pytestmark = pytest.mark.filterwarnings("ignore")


def chosen():
    match os.environ.get("TRTCOMPILE_OPINFO"):
        case None:
            return sorted(ENTRIES, key=lambda name: random.Random(SEED + name).random())[:30]
        case "listed":
            return [name for name in ENTRIES if any(name in table for table in exceptions.OUTCOMES)]
        case "all":
            return list(ENTRIES)
        case names:
            return names.split(",")


def take(samples, count):
    return list(itertools.islice(samples, count * DEPTH))


def compile_samples(samples, inputs):
    with warnings.catch_warnings():
        # A repair must not hide a faulty converter, even where the op may fall back.
        warnings.filterwarnings("error", "trtcompile repaired", trtcompile.TrtCompileWarning)
        options = {"min_block_size": 1, "runtime": RUNTIME}
        return trtcompile.compile(Model(samples), [inputs, UNUSED], **options)


def compare(name, fast, samples):
    torch.manual_seed(42)  # as OpInfo does before each call of a random op
    results = fast([on_device(sample.tensors) for sample in samples], UNUSED)
    # What fell back may differ between devices, as the signs of singular vectors do.
    device = DEVICE if fast.report.fallbacks else "cpu"
    for sample, actual in zip(samples, results, strict=True):
        actual = [x.to(device) if isinstance(x, torch.Tensor) else x for x in actual]
        expected = sample.eager(device)
        # Some of eager's half-precision kernels round at every step, and are the less accurate.
        # And the types of auxiliary results, such as a norm's statistics, depend on the device.
        if (
            (error := difference(name, sample, actual, expected))
            and difference(name, sample, actual, sample.eager_in_float32(device))
            and difference(name, sample, on_device(actual), sample.eager(DEVICE))
        ):
            values = f"inputs: {sample.tensors}\nours: {actual}\neager: {expected}"
            pytest.fail(f"{sample}\n{error}\n{values}", pytrace=False)


def difference(name, sample, actual, expected):
    actual, expected = pytree.tree_map_only(torch.Tensor, torch.Tensor.to_dense, (actual, expected))
    if name in exceptions.UNINITIALIZED:
        actual, expected = ([torch.zeros_like(x) for x in side] for side in (actual, expected))
    if name in exceptions.SIGNS:
        actual, expected = ([x.abs() for x in side[:2]] for side in (actual, expected))
    if name in exceptions.TIES and sample.tensors[0].dtype != torch.float32:
        actual, expected = actual[:1], expected[:1]
    try:
        assert_close(actual, expected)
    except AssertionError as error:
        return error
    return None


def outcome_of(fast):
    if reasons := {f"{fallback.op}: {fallback.reason}": 0 for fallback in fast.report.fallbacks}:
        return "fallback", "; ".join(reasons)
    assert len(fast.engines) <= 1
    return ("engine", "") if fast.engines else ("constant", "")


def run_static(name, samples):
    try:
        fast = compile_samples(samples, [on_device(sample.tensors) for sample in samples])
    except trtcompile.TrtCompileError as error:
        if "torch.export could not trace" not in str(error):
            raise
        return "not exported", str(error.__cause__)[:200]
    compare(name, fast, samples)
    return outcome_of(fast)


def run_dynamic(name, op):
    """Starts from the widest ranges, and narrows them while the op's trace does not hold there."""
    refusal = "no sample has an axis that may change"
    pool = take(draw(op, dtypes_of(op)[0]), 12)
    thin = name not in exceptions.NEVER_SIZE_ONE
    for to_one, limit, count in ((thin, None, 2), (False, None, 2), (False, 1, 1)):
        count = 1 if name in exceptions.RANDOM else count * DEPTH
        pairs = ((sample, shrinkable(sample, to_one=to_one, limit=limit)) for sample in pool)
        if not (pairs := list(itertools.islice((pair for pair in pairs if pair[1]), count))):
            continue
        samples = [sample for sample, _ in pairs]
        try:
            fast = compile_samples(samples, [ranges(*pair) for pair in pairs])
        except trtcompile.TrtCompileError as error:
            untraced = str(error).startswith("torch.export could not")
            if not untraced and not isinstance(error, trtcompile.ProfileError):
                raise
            refusal = str(error)[:300]
            continue
        compare(name, fast, samples)
        compare(name, fast, [sample.resized(least) for sample, least in pairs])
        return outcome_of(fast)
    return "no ranges", refusal


def cases(*excluded):
    return [name for name in chosen() if not any(name in table for table in excluded)]


def expect(outcome, allowed, name):
    kind, detail = outcome
    listed = [key for key, tables in allowed.items() if any(name in table for table in tables)]
    if kind == "engine":
        assert not listed, f"it runs wholly in an engine, but is listed as: {listed[0]}"
    else:
        assert kind in listed, f"{kind}, for no listed reason: {detail}"


@pytest.mark.parametrize("name", cases())
def test_static(name, record_property):
    op = ENTRIES[name]
    first, *others = dtypes_of(op)
    samples, apart = take(draw(op, first), 4), []
    if name in exceptions.RANDOM:
        samples, others = samples[:1], []
    for dtype in others:
        falls_back = dtype not in FLOATS and name in exceptions.INTEGERS_FALL_BACK
        (apart if falls_back else samples).extend(take(draw(op, dtype), 1))
    outcome = run_static(name, samples) if samples else ("not exported", "no sample is dense")
    if apart:
        assert run_static(name, apart)[0] == "fallback", "its integers are listed as falling back"
    record_property("outcome", outcome[0])
    allowed = {
        "fallback": [exceptions.FALLS_BACK, exceptions.STATIC_FALLS_BACK],
        "constant": [exceptions.CONSTANT],
        "not exported": [exceptions.NOT_EXPORTED],
    }
    expect(outcome, allowed, name)


@pytest.mark.parametrize("name", cases(exceptions.NOT_EXPORTED, exceptions.CONSTANT))
def test_dynamic(name, record_property, monkeypatch):
    monkeypatch.setattr("trtcompile.frontend.branches.MAX_SPLITS", 0)  # one trace for all sizes
    outcome = run_dynamic(name, ENTRIES[name])
    record_property("outcome", outcome[0])
    allowed = {
        "fallback": [exceptions.FALLS_BACK, exceptions.DYNAMIC_FALLS_BACK],
        "no ranges": [exceptions.FALLS_BACK, exceptions.NO_RANGES],
    }
    expect(outcome, allowed, name)
