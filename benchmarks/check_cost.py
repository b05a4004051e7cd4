"""Times from `compile` to a first result on each profile, with checking and without.

Each case runs in a new process, first with empty caches and then with the ones that this left.
"""

import argparse
import concurrent.futures
import os
import subprocess
import sys
import tempfile
import time

import torch
import torchvision
from workloads import bert, floats, tokens

import trtcompile

IMAGE = (3, 224, 224)
#: The model, a call at each profile's optimum, and the least and the greatest shape of the second.
MODELS = {
    "bert": (bert, [tokens(1, 128), tokens(16, 128)], (1, 8), (64, 512)),
    "resnet50": (
        torchvision.models.resnet50,
        [floats(1, *IMAGE), floats(32, *IMAGE)],
        *((2, *IMAGE), (64, *IMAGE)),
    ),
}


@torch.no_grad()
def seconds(name: str, verify: bool | None) -> float:
    create, makers, low, high = MODELS[name]
    model, calls = create().cuda().half().eval(), [make() for make in makers]
    (one,), (many,) = calls
    profiles = [
        {"shape": one.shape},
        {"min_shape": low, "opt_shape": many.shape, "max_shape": high},
    ]
    inputs = [trtcompile.Input(profiles=profiles, dtype=one.dtype)]
    torch.cuda.synchronize()
    start = time.perf_counter()
    fast = trtcompile.compile(model, inputs, verify=verify)
    for call in calls:
        fast(*call)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    assert all(bool(x.checked_on) == (verify is None) for x in fast.report.engines)
    assert not fast.report.repairs
    return elapsed


def cold_and_warm(name: str, mode: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TRTCOMPILE_CACHE_DIR": folder, "CUDA_CACHE_PATH": f"{folder}/driver"}
        line = [sys.executable, __file__, name, "--one", mode]
        return [float(subprocess.check_output(line, env=os.environ | caches)) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(MODELS))
    parser.add_argument("--one", choices=["checked", "unchecked"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print(seconds(*arguments.workloads, None if arguments.one == "checked" else False))
        return
    cases = [(name, mode) for name in arguments.workloads for mode in ("checked", "unchecked")]
    with concurrent.futures.ThreadPoolExecutor(max((os.cpu_count() or 1) // 4, 1)) as pool:
        times = dict(zip(cases, pool.map(lambda case: cold_and_warm(*case), cases), strict=True))
    for name in arguments.workloads:
        pairs = zip(
            ("cold", "cached"), times[name, "checked"], times[name, "unchecked"], strict=True
        )
        for cache, checked, unchecked in pairs:
            ratio = checked / unchecked
            print(f"{name}, {cache}: {checked:.1f} s against {unchecked:.1f}, {ratio:.2f} times")


if __name__ == "__main__":
    main()
