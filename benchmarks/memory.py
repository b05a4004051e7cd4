"""Shows that memory stays flat over many calls and shapes: python benchmarks/memory.py"""

import argparse
import gc
import os
import random
import time
from pathlib import Path

import torch

import trtcompile
from trtcompile.runtime.executors.plan import MAX_SHAPE_CHANGES

WIDTH = 64


def usage() -> tuple[float, float]:
    """This process's resident memory and all that is in use on the GPU, in MiB."""
    torch.cuda.synchronize()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = torch.cuda.mem_get_info()
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, (total - free) / 2**20


def measure(runtime: str, calls: int, shapes: int, specialize: bool) -> None:
    layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, WIDTH)]
    model = torch.nn.Sequential(*layers).cuda().half().requires_grad_(False)
    profiles = [
        {"min_shape": (low, WIDTH), "opt_shape": (high, WIDTH), "max_shape": (high, WIDTH)}
        for low, high in [(1, shapes // 2), (shapes // 2 + 1, shapes)]
    ]
    fast = trtcompile.compile(
        model,
        [trtcompile.Input(profiles=profiles, dtype=torch.half)],
        runtime=runtime,
        specialize_kernels=specialize,
        require_full_compilation=True,
    )
    data = torch.randn(shapes, WIDTH, dtype=torch.half, device="cuda")
    expected = model(data)
    inputs = [data[:rows] for rows in range(1, shapes + 1)]
    shuffle = random.Random(0).shuffle
    start = time.perf_counter()

    def sweep(repeats: int) -> int:
        """Visits every shape. There are more shapes than graphs, so each is captured anew."""
        shuffle(inputs)
        for x in inputs:
            for _ in range(repeats):
                output = fast(x)
        torch.testing.assert_close(output, expected[: len(output)], rtol=1e-2, atol=1e-2)
        return shapes * repeats

    def report(when: str) -> tuple[float, float]:
        host, gpu = usage()
        elapsed = time.perf_counter() - start
        print(f"{runtime:8}{when:22}{host:10.1f}{gpu:10.1f}{elapsed:9.1f}", flush=True)
        return host, gpu

    # Each profile's context is renewed a few times, so that memory has reached its steady peak.
    for _ in range(max(2, 6 * MAX_SHAPE_CHANGES // shapes)):
        sweep(3)
    full = report("caches full")
    done = 0
    for share in (0.5, 1):
        while done < calls * share:
            done += sweep(20)
        last = report(f"after {done:,} calls")
    print(f"{runtime:8}{'growth':22}{last[0] - full[0]:+10.1f}{last[1] - full[1]:+10.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--shapes", type=int, default=500)
    parser.add_argument("--runtimes", nargs="+", default=["cpp", "python"])
    parser.add_argument(
        "--specialize", action="store_true", help="compile kernels for each shape, which is slow"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, specialize_kernels={arguments.specialize}")
    print(f"{'':30}{'host MiB':>10}{'GPU MiB':>10}{'seconds':>9}")
    for runtime in arguments.runtimes:
        measure(runtime, arguments.calls, arguments.shapes, arguments.specialize)
        gc.collect()


if __name__ == "__main__":
    main()
