"""Times BERT-base from `load` to its first results, cold and warm: python benchmarks/startup.py

Each measurement is a new process. The model has random fp16 weights and two profiles.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import trtcompile

PROFILES = [
    {"name": "single", "min_shape": (1, 2), "opt_shape": (1, 128), "max_shape": (1, 512)},
    {"name": "batch", "min_shape": (2, 2), "opt_shape": (16, 128), "max_shape": (32, 512)},
]


class Builds(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += record.getMessage().startswith("Built")


def compile_model(folder: Path, layers: int) -> dict[str, Any]:
    """Also saves the model, and what eager makes of an input for each profile."""
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = BertModel(BertConfig(num_hidden_layers=layers)).half().eval()
    log = logging.getLogger("trtcompile.compiler.engines")
    log.setLevel(logging.INFO)
    log.addHandler(builds := Builds())
    start = time.perf_counter()
    fast = trtcompile.compile(model, [trtcompile.Input(profiles=PROFILES, dtype=torch.int64)])
    seconds = time.perf_counter() - start
    if not (path := folder / "model.trtc").exists():
        trtcompile.save(fast, path)
        ids = [torch.randint(1000, shape["opt_shape"], device=model.device) for shape in PROFILES]
        with torch.no_grad():
            torch.save([(x, model(x).last_hidden_state) for x in ids], folder / "expected.pt")
    return {"seconds": seconds, "built": builds.count, "engines": len(fast.engines)}


def first_results(folder: Path, name: str, runtime: str) -> dict[str, Any]:
    """The clock starts after the imports and torch's own start on the GPU, which no cache helps."""
    cases, load = torch.load(folder / "expected.pt"), trtcompile.load
    torch.cuda.synchronize()
    start = time.perf_counter()
    fast = load(folder / name, runtime=runtime)
    loaded = time.perf_counter()
    results = [fast(ids).last_hidden_state for ids, _ in cases]
    torch.cuda.synchronize()
    end = time.perf_counter()
    for result, (_, expected) in zip(results, cases, strict=True):
        error = (result.float() - expected.float()).norm() / expected.float().norm()
        assert error < 0.01, f"the result is {error:.2%} away from eager's"
    if not (path := folder / f"{runtime}.trtc").exists():
        trtcompile.save(fast, path)  # with the kernels that it has just compiled
    return {"seconds": end - start, "load": loaded - start}


def measure(folder: Path, layers: int, runtimes: list[str]) -> bool:
    def run(cache: str, *job: Any) -> dict[str, Any]:
        # The driver has a cache of compiled kernels too, which a cold start must not find.
        caches = {"TRTCOMPILE_CACHE_DIR": folder / cache, "CUDA_CACHE_PATH": folder / f"{cache}.cu"}
        environment = os.environ | caches | {"TRTCOMPILE_CACHE": "1"}
        line = [sys.executable, __file__, "--job", json.dumps([str(folder), *job])]
        output = subprocess.check_output(line, env=environment, text=True)
        return json.loads(output.splitlines()[-1])

    compiles = [run("engines", layers) for _ in range(2)]
    for label, result in zip(("first compile", "second compile"), compiles, strict=True):
        built = f"built {result['built']} of {result['engines']} engine(s)"
        print(f"{label:32}{result['seconds']:7.2f} s  {built}", flush=True)
    met = compiles[0]["built"] > 0 and compiles[1]["built"] == 0
    for runtime in runtimes:
        cold = None
        for label, cache, name in [
            ("cold", runtime, "model.trtc"),
            ("warm cache", runtime, "model.trtc"),
            ("kernels in the file", f"{runtime}-empty", f"{runtime}.trtc"),
        ]:
            result = run(cache, name, runtime)
            share = result["seconds"] / (cold := cold or result)["seconds"]
            met &= result is cold or share <= 0.2
            figures = f"{result['seconds']:7.2f} s  {share:4.0%} of cold"
            print(f"{runtime:8}{label:24}{figures}, load {result['load']:.2f} s", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument(
        "--runtimes", nargs="*", default=["cpp", "python"], help="with none, only compile"
    )
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        folder, *job = json.loads(arguments.job)
        print(json.dumps((compile_model if len(job) == 1 else first_results)(Path(folder), *job)))
        return
    if arguments.runtimes and not torch.cuda.is_available():
        parser.error("timing a runtime needs a GPU")
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if not measure(Path(folder), arguments.layers, arguments.runtimes):
            sys.exit("A second compile must build nothing, and a warm start take 20% at most.")


if __name__ == "__main__":
    main()
