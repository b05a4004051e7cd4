"""Compiles one case, calls it, and judges the results."""

import contextlib
import copy
import dataclasses
import gc
import time
import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import trtcompile

from .blocks import LeftToPyTorch
from .cases import MODES, generate
from .judge import fault

PASSES = {"checked": {}, "unchecked": {"verify": False}}


@dataclasses.dataclass
class Outcome:
    seed: int
    #: right, wrong, dead (the process died or hung), raised (by a call), refused (by `compile`),
    #: or invalid (eager itself fails, which is the fuzzer's fault).
    verdict: str = "right"
    detail: str = ""
    mode: str = ""
    engines: int = 0
    #: The ops that stayed in PyTorch though the model did not ask for it, with the reasons.
    fallbacks: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    seconds: float = 0


def run_pass(job, **settings):
    label, seed = job
    return run_seed(seed, **settings, **PASSES[label])


def run_seed(seed, small=False, keep=None, **options):
    """The `Outcome` of a seed. Raises only if the CUDA context is lost."""
    start, case = time.monotonic(), generate(seed, small, keep)
    outcome = Outcome(seed, mode=case.mode)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.no_grad(), _tf32(MODES[case.mode].tf32), warnings.catch_warnings(record=True) as log:
        warnings.simplefilter("always", trtcompile.TrtCompileWarning)
        try:
            _run(case, device, options, outcome)
        except Exception as error:
            outcome.detail = f"{type(error).__name__}: {error}"
            if device == "cuda":
                torch.cuda.synchronize()
    ours = (w for w in log if issubclass(w.category, trtcompile.TrtCompileWarning))
    outcome.warnings = [str(warning.message) for warning in ours]
    if device == "cuda":  # other processes share the GPU's memory
        gc.collect()
        torch.cuda.empty_cache()
    outcome.seconds = round(time.monotonic() - start, 1)
    return outcome


def _run(case, device, options, outcome):
    """Before each step, sets the verdict that an exception in it would mean."""
    mode = MODES[case.mode]
    model = case.model.to(device, mode.dtype)
    eager, exact = (copy.deepcopy(model).to(dtype) for dtype in (mode.rounding, torch.float64))

    outcome.verdict = "refused"
    options = {"cache": False, "precision": mode.precision} | options
    if device == "cuda":
        options.setdefault("runtime", case.runtime)
    if any(isinstance(block, LeftToPyTorch) for block in model.blocks):
        options["min_block_size"] = 1
    fast = trtcompile.compile(model, case.declared(), **options)
    outcome.engines = len(fast.engines)
    unasked = (f for f in fast.report.fallbacks if f.op != LeftToPyTorch.OP)
    outcome.fallbacks = [f"{fallback.op}: {fallback.reason}" for fallback in unasked]

    # Inputs change and nothing waits between calls, so that a race reads the last call's values.
    # Four calls at one shape are enqueued, captured and twice replayed.
    outcome.verdict, results = "raised", []
    for profile, sizes in case.calls:
        with trtcompile.optimization_profile(fast, profile):
            for repeat in range(4 if device == "cuda" else 1):
                inputs = case.inputs(sizes, device)
                results.append(
                    (f"call {repeat} in profile {profile} at {sizes}", inputs, fast(*inputs))
                )
    if device == "cuda":
        torch.cuda.synchronize()

    outcome.verdict, faults = "invalid", {}
    for call, (label, inputs, outputs) in enumerate(results):
        expected = _evaluate(eager, inputs, mode.rounding), _evaluate(exact, inputs, torch.float64)
        for number, (ours, *theirs) in enumerate(zip(outputs, *expected, strict=True)):
            problem = fault(ours, *theirs) if ours.dtype == mode.dtype else f"it is {ours.dtype}"
            if problem:
                faults.setdefault(call, f"output {number} of {label}: {problem}")
    outcome.verdict = "wrong" if faults else "right"
    if faults:
        outcome.detail = f"{len(faults)} of {len(results)} calls; {faults[min(faults)]}"


def _evaluate(model, inputs, dtype):
    with sdpa_kernel(SDPBackend.MATH):  # cuDNN's attention would compile a kernel for each shape
        outputs = model(*(x.to(dtype) if x.is_floating_point() else x for x in inputs))
    if not all(output.isfinite().all() for output in outputs):
        raise OverflowError(f"eager's result in {dtype} is not finite")
    return outputs


@contextlib.contextmanager
def _tf32(allowed):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
