"""`trtcompile bench`: the latency of a saved model."""

import itertools
import json
import time
from typing import Any

import torch

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.profiles.examples import made_up
from trtcompile.tools.cli.loading import load_on_gpu
from trtcompile.tools.cli.terminal import print_rows


def bench(arguments: Any) -> None:
    """Measure a saved model's latency on each profile, on made-up inputs."""
    graphs = {} if arguments.cuda_graphs is None else {"cuda_graphs": arguments.cuda_graphs}
    module = load_on_gpu(arguments, **graphs)
    table, placement = module.profile_table, module.placement
    wanted = [int(x) if x.isdecimal() and x not in table.names else x for x in arguments.profile]
    if "auto" in wanted:
        raise TrtCompileError("Leave out --profile to time every profile.")
    results: list[dict[str, Any]] = []
    for profile in [*map(table.index, wanted)] or range(len(table.names)):
        call, shapes = _sample_call(module, profile, arguments.at)
        with trtcompile.optimization_profile(module, profile), torch.cuda.device(placement.device):
            times = _time(module, call, arguments.calls)
        shares = torch.tensor([0.5, 0.9, 0.99], dtype=torch.float64)
        values = torch.tensor(times, dtype=torch.float64).quantile(shares).tolist()
        latency = dict(zip(("p50", "p90", "p99"), values, strict=True))
        name = table.names[profile]
        results.append({"profile": profile, "name": name, "shapes": shapes, "latency_us": latency})
    setup = {
        "gpu": torch.cuda.get_device_name(placement.device),
        "runtime": placement.runtime,
        "cuda_graphs": placement.options.cuda_graphs,
        "calls": arguments.calls,
    }
    if arguments.json:
        print(json.dumps(setup | {"profiles": results}, indent=2))
        return
    print_rows(setup)
    print(f"\n{'profile':16}{'p50 us':>10}{'p90 us':>10}{'p99 us':>10}  shapes")
    for row in results:
        figures = "".join(f"{value:10.1f}" for value in row["latency_us"].values())
        sizes = " ".join(f"{k}={','.join(map(str, v))}" for k, v in row["shapes"].items())
        print(f"{row['profile']} {row['name'] or '':14}{figures}  {sizes}")


def _sample_call(module: Any, profile: int, corner: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keyword arguments, and each input's shape."""
    signature, table = module.artifact.signature, module.profile_table
    sizes = table.corner(profile, corner)
    leaves = made_up(table, sizes, module.placement.device)
    shapes = {spec.name: list(shape) for spec, shape in zip(table.inputs, sizes, strict=True)}
    for index, constant in sorted(signature.constants.items()):
        leaves.insert(index, constant)
    remaining = iter(leaves)
    call = {
        name: structure.unflatten([next(remaining) for _ in range(structure.num_leaves)])
        for name, structure in signature.arguments.items()
    }
    return call, shapes


def _time(module: Any, call: dict[str, Any], count: int) -> list[float]:
    """Microseconds from each call until the GPU has finished it."""
    untimed, times = 10, []
    # By position where possible, as most callers do, since that is the faster path.
    names, kwargs = iter(module.artifact.signature.positional), dict(call)
    args = [kwargs.pop(name) for name in itertools.takewhile(call.__contains__, names)]
    state = [(buffer, buffer.clone()) for buffer in module.buffers()]
    for _ in range(untimed + count):
        for buffer, saved in state:  # a position that kept advancing would leave its KV cache
            buffer.copy_(saved)
        torch.cuda.synchronize()
        start = time.perf_counter()
        module(*args, **kwargs)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    for buffer, saved in state:
        buffer.copy_(saved)
    return times[untimed:]
