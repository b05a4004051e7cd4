"""`generate()` beside transformers' own with a static cache and Inductor, on a random Llama.

With a second `--lengths`, it shows whether a longer cache slows the same requests.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from workloads import LLAMAS, llama

import trtcompile

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = LLAMAS | {
    "tiny": {"layers": 1, "width": 64, "inner": 64, "heads": (2, 1), "vocabulary": 64}
}


def median_ms(call: Callable[[], Any], runs: int, before: Callable[[], Any] = list) -> float:
    times = []
    for _ in range(2 + runs):  # the first two compile and capture
        before()
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        call()
        torch.get_device_module(DEVICE).synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[2:])


def generating(label: str, model: Any, args: argparse.Namespace, **settings: Any) -> None:
    for rows in args.batches:
        ids = torch.randint(3, 64, (rows, args.prompt), device=DEVICE)
        run = functools.partial(model.generate, ids, do_sample=False, eos_token_id=None, **settings)
        whole = median_ms(functools.partial(run, max_new_tokens=args.tokens), args.runs)
        first = median_ms(functools.partial(run, max_new_tokens=1), args.runs)
        rate = rows * args.tokens / whole * 1e3
        print(f"{label}, batch {rows}: {rate:.0f} tokens/s, first token {first:.1f} ms", flush=True)


def stepping(label: str, fast: Any, args: argparse.Namespace) -> None:
    ids = torch.randint(3, 64, (max(args.batches), 4 * args.prompt), device=DEVICE)
    prefill = median_ms(lambda: fast.step(ids[:1]), args.runs, before=fast.release)
    print(f"{label}: prefill of {ids.shape[1]} takes {prefill:.2f} ms")
    for rows in args.batches:
        fast.release()
        fast.step(ids[:rows, : args.prompt])
        decode = median_ms(functools.partial(fast.step, ids[:rows, :1].clone()), 4 * args.runs)
        print(f"{label}, batch {rows}: decode from position {args.prompt} takes {decode:.3f} ms")
    fast.release()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1b")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024], help="each a max_length")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--no-verify", action="store_true")
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    if DEVICE == "cpu":
        print("Without a GPU these times mean nothing.")

    with torch.device(DEVICE):
        extra = {"tie_word_embeddings": args.size != "8b"}
        model = llama(**SIZES[args.size], **extra, max_position_embeddings=max(args.lengths))
    model = model.bfloat16().eval()
    weights = sum(x.nbytes for x in model.parameters())
    for length in args.lengths:
        label, start = f"trtcompile, {length} slots", time.perf_counter()
        fast = trtcompile.compile_generator(
            model,
            max_batch_size=max(args.batches),
            max_length=length,
            tune=args.tune,
            verify=False if args.no_verify else None,
        )
        fast.warmup()
        share = sum(engine.plan_bytes for engine in fast.report.engines) / weights
        print(f"{label}: ready in {time.perf_counter() - start:.0f} s, plan {share:.3f} x weights")
        generating(label, fast, args)
        stepping(label, fast, args)
        print(
            f"{label}: {fast.parts['step'].serving_stats()['stalls']} calls waited for a compiler"
        )
        del fast
    if not args.no_peer:
        generating("transformers", model, args, cache_implementation="static", use_cache=True)


if __name__ == "__main__":
    main()
