"""Compiles random models, and compares them with float64. Exits with 1 unless all are right."""

import argparse
import dataclasses
import functools
import json
import math
import os
import sys
import time
from pathlib import Path

from . import pool
from .cases import generate
from .trial import Outcome, run_seed

VERDICTS = ("right", "wrong", "dead", "raised", "refused", "invalid")


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--first", type=int, default=0, metavar="SEED", help="the first model's seed")
    add("--models", type=int, default=20, metavar="N", help="how many seeds to run")
    add("--jobs", type=int, default=1, metavar="J", help="how many processes to run them in")
    add("--no-verify", action="store_true", help="compile with verify=False")
    add("--cache", type=Path, metavar="FOLDER", help="keep plans and kernels here for a later run")
    add("--seconds", type=float, default=math.inf, metavar="LIMIT", help="stop after this long")
    add("--patience", type=float, default=90, help="the seconds after which a model has hung")
    add("--json", type=Path, metavar="FILE", help="write the counts and every outcome")
    add("--small", action="store_true", help="draw only models that are quick on a CPU")
    add("--replay", type=int, metavar="SEED", help="print one model, and run it in this process")
    add("--show", type=int, metavar="SEED", help="only print one model")
    add("--blocks", type=int, metavar="N", help="keep only the first N blocks of a model")
    return parser.parse_args()


def announce(outcome):
    """Prints a line for each thing that is amiss."""
    lines = [] if outcome.verdict == "right" else [(outcome.verdict, outcome.detail)]
    if outcome.fallbacks:
        lines.append(("fallback", f"{len(outcome.fallbacks)} ops, first {outcome.fallbacks[0]}"))
    for label, text in lines + [("warning", text) for text in outcome.warnings]:
        print(label.upper(), outcome.seed, " ".join(text.split())[:700], flush=True)


def count(outcomes, models):
    counts = {verdict: sum(o.verdict == verdict for o in outcomes) for verdict in VERDICTS}
    return {
        "models": len(outcomes),
        **counts,
        "fell_back": sum(bool(outcome.fallbacks) for outcome in outcomes),
        "warned": sum(bool(outcome.warnings) for outcome in outcomes),
        "unfinished": models - len(outcomes),
    }


def main():
    args, start, outcomes = parse(), time.monotonic(), []
    options = {"verify": False} if args.no_verify else {}
    if args.cache:
        options |= {"cache": True, "cache_dir": args.cache}
    run = functools.partial(run_seed, small=args.small, keep=args.blocks, **options)
    if args.show is not None:
        print(generate(args.show, args.small, args.blocks))
        return 0
    if args.replay is not None:
        print(generate(args.replay, args.small, args.blocks), flush=True)
        seeds = [args.replay]
        results = [(args.replay, run(args.replay))]
    else:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        seeds = range(args.first, args.first + args.models)
        results = pool.results(run, seeds, args.jobs, args.seconds, args.patience)
    try:
        for seed, result in results:
            died = isinstance(result, pool.Death)
            outcomes.append(Outcome(seed, "dead", ": ".join(result)) if died else result)
            announce(outcomes[-1])
    finally:
        if missing := sorted(set(seeds) - {outcome.seed for outcome in outcomes}):
            print("INTERRUPTED", *missing[: args.jobs])
        counts = count(outcomes, len(seeds)) | {"seconds": round(time.monotonic() - start)}
        print("SUMMARY", *(f"{name}={value}" for name, value in counts.items()), flush=True)
        if args.json:
            document = {"counts": counts, "outcomes": list(map(dataclasses.asdict, outcomes))}
            args.json.write_text(json.dumps(document, indent=1))
    return int(not outcomes or counts["right"] < len(outcomes))


if __name__ == "__main__":
    sys.exit(main())
