"""`trtcompile check`: runs the checks that a saved model carries."""

from typing import Any

from trtcompile import TrtCompileError
from trtcompile.profiles.input import profile_label
from trtcompile.runtime import cuda
from trtcompile.tools.cli.loading import load_on_gpu


def check(arguments: Any) -> None:
    """Compare a saved model's engines, on this GPU, with PyTorch's results from compile time."""
    module = load_on_gpu(arguments)
    names, failed, unchecked = module.profile_table.names, 0, 0
    print(f"On {cuda.describe(module.placement.device)}:")
    served = (variant.profiles for variant in module.variants for _ in variant.engines)
    for engine, profiles in zip(module.engines, served, strict=True):
        failures = engine.check(again=True)
        covered = {check.call.profile for check in engine.artifact.checks}
        for own, declared in enumerate(profiles):
            verdict = "passed" if own in covered else "has no check"
            verdict = f"FAILED: {failures[own]}" if own in failures else verdict
            print(f"  {engine.spec.name}, {profile_label(names, declared)}: {verdict}")
        failed, unchecked = failed + len(failures), unchecked + len(profiles) - len(covered)
    if failed:
        raise TrtCompileError(f"{failed} check(s) failed. Compile the model on this GPU.")
    if unchecked:
        raise TrtCompileError(
            f"{arguments.model} lacks {unchecked} check(s), as a file does that was compiled with "
            "verify=False or by an older trtcompile, or has other weights now. Compile it again."
        )
