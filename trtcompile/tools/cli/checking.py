"""`trtcompile check`: runs the checks that a saved model carries."""

from typing import Any

import torch

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.profiles.input import profile_label
from trtcompile.runtime import cuda


def check(arguments: Any) -> None:
    """Compare a saved model's engines, on this GPU, with PyTorch's results from compile time."""
    if not (arguments.device.startswith("cuda") and torch.cuda.is_available()):
        raise TrtCompileError("Engines are checked only on a GPU. See `trtcompile doctor`.")
    module = trtcompile.load(arguments.model, device=arguments.device, runtime=arguments.runtime)
    names, failed, unchecked = module.profile_table.names, 0, 0
    print(f"On {cuda.describe(module.placement.device)}:")
    for engine in module.engines:
        failures = engine.check(again=True)
        covered = {check.call.profile for check in engine.artifact.checks}
        for profile in range(len(names)):
            verdict = "passed" if profile in covered else "has no check"
            verdict = f"FAILED: {failures[profile]}" if profile in failures else verdict
            print(f"  {engine.spec.name}, {profile_label(names, profile)}: {verdict}")
        failed, unchecked = failed + len(failures), unchecked + len(names) - len(covered)
    if failed:
        raise TrtCompileError(f"{failed} check(s) failed. Compile the model on this GPU.")
    if unchecked:
        raise TrtCompileError(
            f"{arguments.model} lacks {unchecked} check(s), as a file does that was compiled with "
            "verify=False or by an older trtcompile. Compile it again."
        )
