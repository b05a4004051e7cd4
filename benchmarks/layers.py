"""Profiles the layers of BERT-base, in float16 at 1x128."""

import argparse
import json
from pathlib import Path

from rig.workloads import TWO_PROFILES

import trtcompile
from trtcompile.tools.attribution import attribute
from trtcompile.tools.profiler import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--raw", type=Path, help="write the inspector's JSON and the raw timings")
    parser.add_argument("--trace", type=Path, help="write a Chrome trace")
    arguments = parser.parse_args()

    workload = TWO_PROFILES["bert"]
    inputs = workload.calls["1x128"]()
    fast = trtcompile.compile(
        workload.model(), inputs, profiling_verbosity="detailed", require_full_compilation=True
    )
    measurements = measure(fast, inputs, None, "auto", runs=20)
    if arguments.raw:
        arguments.raw.write_text(json.dumps([each._asdict() for each in measurements]))
    result = attribute(measurements)
    if arguments.trace:
        result.save_trace(arguments.trace)
    print(result)
    print(f"\nAttributed to modules: {result.attributed:.1%} of {result.microseconds:.1f} us")


if __name__ == "__main__":
    main()
