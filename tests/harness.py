"""Compiles a model, asserts that engines do its work, and compares it with eager."""

import copy
import dataclasses
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from trtcompile import Input
from trtcompile.artifact.choices import Choices
from trtcompile.frontend.compile import compile_with
from trtcompile.partition import support

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
#: "python" or "cpp" runs the whole suite on that runtime.
RUNTIME = os.environ.get("TRTCOMPILE_TEST_RUNTIME", "auto")

#: The error allowed in a float: this share of its own size plus this share of the tensor's RMS.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def ranged(*profiles, dtype=torch.float32):
    """An Input from profiles such as (1, (2, 8, 16)): each axis a size or (min, opt, max)."""
    triples = [[(n, n, n) if isinstance(n, int) else n for n in shape] for shape in profiles]
    keys = ("min_shape", "opt_shape", "max_shape")
    declared = [{key: [axis[i] for axis in axes] for i, key in enumerate(keys)} for axes in triples]
    return Input(profiles=declared, dtype=dtype)


def on_device(tree):
    """Copies on the test device, with the same strides."""

    def move(x):
        if 0 in x.stride() or not x.numel():
            return x.to(DEVICE, copy=True)
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=DEVICE).copy_(x)

    return pytree.tree_map_only(torch.Tensor, move, tree)


def compile_model(
    model, inputs=None, *, engines=1, fallbacks=0, repairs=False, choices=None, **options
):
    """Compiles a function, module or program into that many engines (None: at least one)."""
    if not isinstance(model, torch.export.ExportedProgram):
        model = (model if isinstance(model, nn.Module) else Function(model)).to(DEVICE)
    options = {"min_block_size": 1, "runtime": RUNTIME} | on_device(options)
    with mock.patch.object(support, "log") as log:
        fast = compile_with(choices or Choices(), model, on_device(inputs), **options)
    assert fallbacks or not log.debug.called, f"a decomposition hides that {log.debug.call_args}"
    assert len(fast.engines) == engines if engines is not None else fast.engines, fast.report
    assert fallbacks is None or len(fast.report.fallback_ops) == fallbacks, fast.report
    assert bool(fast.report.repairs) == repairs, fast.report  # one would hide a regression
    return fast


def assert_close(actual, expected):
    """The same structure, dtypes, shapes and NaNs, and values within `TOLERANCE`."""
    actual, structure = pytree.tree_flatten(actual)
    expected, expected_structure = pytree.tree_flatten(expected)
    assert structure == expected_structure
    for ours, theirs in zip(actual, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert (type(ours), ours) == (type(theirs), theirs)
            continue
        share = TOLERANCE.get(theirs.dtype.to_real(), 0)
        finite = theirs[theirs.isfinite()].abs().double() if share else torch.zeros(0)
        rms = finite.square().mean().sqrt().item() if finite.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=share, atol=share * rms, equal_nan=True)


def assert_matches(fast, model, *calls):
    """Each call, a tuple of arguments, gives eager's outputs and leaves eager's mutations."""
    eager = copy.deepcopy(model).to(DEVICE) if isinstance(model, nn.Module) else model
    for call in calls:
        for _ in range(3 if DEVICE.type == "cuda" else 1):  # enqueued, captured, replayed
            ours, theirs = on_device(call), on_device(call)
            with torch.no_grad():
                assert_close(fast(*ours), eager(*theirs))
            assert_close(ours, theirs)
            for name, buffer in fast.named_buffers():
                assert_close(buffer, eager.get_buffer(name))


def check(model, *calls, inputs=None, **options):
    """Compiles for `inputs`, or else for the first call's shapes, and compares every call."""
    fast = compile_model(model, calls[0] if inputs is None else inputs, **options)
    assert_matches(fast, model, *calls)
    return fast


def stand_in(engine, evaluate):
    """Lets a loaded engine, which has no network, run on the CPU."""
    engine._artifact = dataclasses.replace(engine.artifact, evaluate=evaluate)


def beyond_torch_2_11(reason):
    """For what that release of torch cannot do itself."""
    return pytest.mark.xfail(torch.__version__ < "2.12", reason=reason, strict=True)
