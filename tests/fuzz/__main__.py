"""Compiles random models, and compares them with float64. Exits with 1 unless all are right."""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import os
import sys
import time
from pathlib import Path

from . import pool
from .cases import generate
from .trial import PASSES, Outcome, run_pass

VERDICTS = ("right", "wrong", "dead", "raised", "refused", "invalid")


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--first", type=int, default=0, metavar="SEED", help="the first model's seed")
    add("--models", type=int, default=20, metavar="N", help="how many seeds to run")
    add("--jobs", type=int, default=1, metavar="J", help="how many processes to run them in")
    add("--no-verify", action="store_true", help="compile with verify=False")
    add("--both", action="store_true", help="run every seed with checking, and then without")
    add("--cache", type=Path, metavar="FOLDER", help="keep plans and kernels here for a later run")
    add("--seconds", type=float, default=math.inf, metavar="LIMIT", help="stop after this long")
    add("--patience", type=float, default=90, help="the seconds after which a model has hung")
    add("--json", type=Path, metavar="FILE", help="write the counts and every outcome")
    add("--small", action="store_true", help="draw only models that are quick on a CPU")
    add("--replay", type=int, metavar="SEED", help="print one model, and run it in this process")
    add("--show", type=int, metavar="SEED", help="only print one model")
    add("--blocks", type=int, metavar="N", help="keep only the first N blocks of a model")
    return parser.parse_args()


def announce(outcome, label):
    """Prints a line for each thing that is amiss."""
    lines = [] if outcome.verdict == "right" else [(outcome.verdict, outcome.detail)]
    if outcome.fallbacks:
        lines.append(("fallback", f"{len(outcome.fallbacks)} ops, first {outcome.fallbacks[0]}"))
    for kind, text in lines + [("warning", text) for text in outcome.warnings]:
        print(kind.upper(), outcome.seed, label, " ".join(text.split())[:700], flush=True)


def count(outcomes, models):
    counts = {verdict: sum(o.verdict == verdict for o in outcomes) for verdict in VERDICTS}
    return {
        "models": len(outcomes),
        **counts,
        "fell_back": sum(bool(outcome.fallbacks) for outcome in outcomes),
        "warned": sum(bool(outcome.warnings) for outcome in outcomes),
        "unfinished": models - len(outcomes),
    }


def summary(label, outcomes, seeds, seconds):
    if missing := sorted(set(seeds) - {outcome.seed for outcome in outcomes}):
        print("INTERRUPTED", label, *missing[:16])
    counts = count(outcomes, len(seeds)) | {"seconds": round(seconds)}
    print("SUMMARY", label, *(f"{name}={value}" for name, value in counts.items()), flush=True)
    return {"counts": counts, "outcomes": list(map(dataclasses.asdict, outcomes))}


def main():
    args, start = parse(), time.monotonic()
    if args.show is not None:
        print(generate(args.show, args.small, args.blocks))
        return 0
    options = {"cache": True, "cache_dir": args.cache} if args.cache else {}
    work = functools.partial(run_pass, small=args.small, keep=args.blocks, **options)
    labels = PASSES if args.both else ["unchecked" if args.no_verify else "checked"]
    seeds = range(args.first, args.first + args.models) if args.replay is None else [args.replay]
    jobs, outcomes = list(itertools.product(labels, seeds)), {label: [] for label in labels}
    if args.replay is not None:
        print(generate(args.replay, args.small, args.blocks), flush=True)
        results = ((job, work(job)) for job in jobs)
    else:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        results = pool.results(work, jobs, args.jobs, args.seconds, args.patience)
    try:
        for (label, seed), result in results:
            died = isinstance(result, pool.Death)
            outcomes[label].append(Outcome(seed, "dead", ": ".join(result)) if died else result)
            announce(outcomes[label][-1], label)
    finally:
        seconds = time.monotonic() - start
        found = {label: summary(label, each, seeds, seconds) for label, each in outcomes.items()}
        if args.json:
            args.json.write_text(json.dumps(found, indent=1))
    verdicts = {outcome.verdict for each in outcomes.values() for outcome in each}
    return int(verdicts != {"right"})


if __name__ == "__main__":
    sys.exit(main())
