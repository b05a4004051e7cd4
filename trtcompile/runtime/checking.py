"""Runs the checks that an engine carries, on a GPU that it has not passed them on."""

import dataclasses

import torch
import xxhash

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.cache.store import Cache, key
from trtcompile.errors import TensorRTError
from trtcompile.options import Options
from trtcompile.runtime import cuda
from trtcompile.runtime.isolation import RemoteTrial, Trial, is_out_of_memory, isolated
from trtcompile.runtime.kernels import KernelFarm


def check_engine(
    engine: EngineArtifact, device: torch.device, options: Options, *, again: bool = False
) -> tuple[EngineArtifact, dict[int, str]]:
    """Returns the engine with its new kernels, and what is wrong with each profile that fails.

    Unless `again`, an earlier pass on this kind of GPU and driver counts.
    """
    machine, cache = cuda.describe(device), Cache.of(options)
    if not engine.checks or (engine.checked_on == machine and not again):
        return engine, {}
    name = key("passed", xxhash.xxh128_hexdigest(engine.plan), engine.checks, machine)
    failures: dict[int, str] = {}
    if again or not (cache and cache.get(name)):
        for profile in dict.fromkeys(check.call.profile for check in engine.checks):
            engine, problem = _check_profile(engine, profile, device, options)
            failures |= {profile: problem} if problem else {}
        if cache and not failures:
            cache.put(name, b"passed")
    return dataclasses.replace(engine, checked_on="" if failures else machine), failures


def _check_profile(
    engine: EngineArtifact, profile: int, device: torch.device, options: Options
) -> tuple[EngineArtifact, str | None]:
    """Each profile gets a trial of its own, since a crash ends one."""
    try:
        with isolated(engine, device, options) as trial:
            problem = _first_violation(engine, trial, profile, device, options)
            return dataclasses.replace(engine, kernels=trial.kernels()), problem
    except TensorRTError as error:
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(str(error)) from None
        return engine, f"it does not run: {error}"


def _first_violation(
    engine: EngineArtifact,
    trial: Trial | RemoteTrial,
    profile: int,
    device: torch.device,
    options: Options,
) -> str | None:
    checks = [check for check in engine.checks if check.call.profile == profile]
    farm = KernelFarm(lambda: engine, device, options, trial.add_kernels)
    for index in farm.assisting([engine.spec.if_fixed(profile, x.call.shapes) for x in checks]):
        check = checks[index]
        inputs = check.call.inputs(engine.spec.table.inputs, device)
        if found := check.violation(trial.run(inputs, profile)):
            shapes = ", ".join(map(str, check.call.shapes))
            return f"on inputs of {shapes} it gives {found}"
    return None
