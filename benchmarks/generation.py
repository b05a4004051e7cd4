"""`generate()` beside transformers' own, and single steps beside Inductor, on random Llamas."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from rig.measures import allowed_error, error, median_us, noting_gpu_bytes, timed
from rig.peers import Job, inductor_best
from rig.processes import Task, alone, note
from rig.records import Rows
from rig.tables import Figure, figures
from rig.workloads import DEVICE, LLAMA_GIGABYTES, decoder, llama, tokens

import trtcompile

PROMPT, LONG_PROMPT, NEW_TOKENS, QUEUED, BATCHES = 128, 512, 128, 32, (1, 16)
#: The size, and the arguments of `compile_generator`.
GENERATORS = {
    # Checking takes minutes at this size, and `stepping` compares with eager anyway.
    "8b": ("8b", {"max_length": 1024, "shapes": [(1, 1, 512), (1, 512, 512)], "verify": False}),
    "batch": ("1b", {"max_length": 1024, "max_batch_size": max(BATCHES)}),
    "long": ("1b", {"max_length": 16384}),
    "1b": ("1b", {"max_length": 1024}),
}


def created(size: str) -> Any:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = llama(size, torch.bfloat16)
    model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False)
    return model


def generating(model: Any, rows: int, **settings: Any) -> None:
    (ids,) = tokens(rows, PROMPT)()
    run = functools.partial(model.generate, ids, attention_mask=torch.ones_like(ids), **settings)
    for _ in range(2):  # the peer compiles and captures
        assert run(max_new_tokens=NEW_TOKENS).shape == (rows, PROMPT + NEW_TOKENS)
    with alone():
        whole = median_us(lambda: run(max_new_tokens=NEW_TOKENS), least=3)
        note(**{f"tokens_per_s {rows}": rows * NEW_TOKENS / whole * 1e6})
        note(**{f"first_token_ms {rows}": median_us(lambda: run(max_new_tokens=1), least=8) / 1e3})


def queued_us(step: Callable[[], Any], before: Callable[[], Any] = list) -> float:
    """For each of many steps that do not wait for the GPU, as those of `generate()` do not."""
    return median_us(lambda: [step() for _ in range(QUEUED)], before, least=4) / QUEUED


def stepping(fast: Any, model: Any) -> None:
    (ids,), (token,) = tokens(1, LONG_PROMPT)(), tokens(1, 1)()

    def prefill() -> None:
        """Only now and then, so that most steps follow a step."""
        if not PROMPT <= fast.lengths[0] < PROMPT + 32:
            fast.release()
            fast.step(ids[:, :PROMPT])

    fast.release()
    note(error=error(fast.step(ids), model(ids, logits_to_keep=1).logits[:, -1]))
    with alone():
        note(prefill_us=median_us(lambda: fast.step(ids), before=fast.release))
        note(decode_us=median_us(lambda: fast.step(token), before=prefill))
        note(queued_us=queued_us(lambda: fast.step(token), before=prefill))


def ours(size: str, arguments: dict[str, Any]) -> None:
    model = created(size)
    fast, seconds = timed(trtcompile.compile_generator, model, **arguments, cache=False)
    note(ready_s=seconds + timed(fast.warmup)[1])
    note(weight_bytes=sum(x.nbytes for x in model.parameters()))
    for rows in BATCHES if fast.max_batch_size > 1 else ():
        generating(fast, rows)
    stepping(fast, model)
    note(stalls=fast.parts["step"].serving_stats()["stalls"])
    config = model.config
    slot = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache = slot * model.dtype.itemsize * fast.max_batch_size * fast.max_length
    with noting_gpu_bytes(fast.parts["step"], besides=cache):
        del fast


def theirs(rows: int) -> None:
    generating(model := created("1b"), rows, cache_implementation="static")
    assert hasattr(model, "_compiled_call"), "transformers did not compile its decode step"


def inductor(size: str) -> None:
    workload = decoder(size)
    job = Job(workload, workload.model(), [workload.calls["decode"]()], 0)
    allowed = allowed_error(job.model, job.calls, workload)
    expected = job.model(*job.calls[0]).clone()
    step = functools.partial(inductor_best(job), *job.calls[0])
    note(error=(found := error(step(), expected)), allowed_error=allowed)
    assert found <= allowed, "Inductor's result is wrong"
    with alone():
        note(decode_us=median_us(step), queued_us=queued_us(step))


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    found = {}
    for name, (size, arguments) in GENERATORS.items():
        work = functools.partial(ours, size, arguments)
        found[name] = Task(work, cores=2, gigabytes=12 + 2.6 * LLAMA_GIGABYTES[size])
    for rows in BATCHES:
        found[f"transformers/{rows}"] = Task(functools.partial(theirs, rows), gigabytes=6)
    for size in ("8b", "1b"):
        work = functools.partial(inductor, size)
        found[f"inductor/{size}"] = Task(work, gigabytes=3 + 1.3 * LLAMA_GIGABYTES[size])
    return found


def table(rows: Rows) -> str:
    found, batch, long = [], rows["batch"], rows["long"]
    for count in BATCHES:
        peer, label = batch.beside(f"transformers/{count}"), f"1B, batch {count}"
        rate, first = f"tokens_per_s {count}", f"first_token_ms {count}"
        found += [
            Figure(f"{label}: tokens a second", batch[rate]),
            Figure(f"{label}: that / transformers' own", batch[rate] / peer[rate], at_least=1.5),
            Figure(f"{label}: ms to the first token", batch[first]),
            Figure(f"{label}: the same for transformers", peer[first]),
        ]
    for size in ("1b", "8b"):
        row, label = rows[size], size.upper()
        peer = row.beside(f"inductor/{size}")
        held = row["gpu_bytes"] / row["weight_bytes"]
        found += [
            Figure(f"{label}: µs for a decode step and a wait", row["decode_us"]),
            Figure(f"{label}: that / Inductor's", row["decode_us"] / peer["decode_us"], 1),
            Figure(f"{label}: µs for each of {QUEUED} steps in a row", row["queued_us"]),
            Figure(f"{label}: that / Inductor's", row["queued_us"] / peer["queued_us"], 1),
            Figure(f"{label}: error of the logits against eager", row["error"]),
            Figure(f"{label}: GPU memory besides cache and scratch / weights", held, 1.15),
        ]
    for name, call in (("decode_us", f"decode at {PROMPT}"), ("prefill_us", "prefill of 512")):
        ratio = long[name] / long.beside("1b")[name]
        found.append(Figure(f"1B, {call}: `max_length` 16,384 / 1,024", ratio, 1.1))
    return figures(*found)
