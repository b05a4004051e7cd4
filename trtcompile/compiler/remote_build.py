"""Runs the builder in the worker, so that a crash in it is an exception here."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.cache.store import Cache
from trtcompile.compiler import progress
from trtcompile.compiler.builder import Settings, build_plan
from trtcompile.network.recipe import Definition, Step
from trtcompile.network.recorder import Recorder
from trtcompile.runtime import worker
from trtcompile.runtime.bars import Bars, shown
from trtcompile.runtime.isolation import warn_unprotected
from trtcompile.runtime.memory import release_host_memory
from trtcompile.target import library


def build_isolated(
    recorder: Recorder, settings: Settings, cache: Cache | None, device: torch.device
) -> bytes:
    """A network that its recipe does not describe in full is built in this process."""
    with shown() as bars:
        if recorder.is_complete:
            try:
                with worker.borrowed() as process:
                    wishes = bars.are_visible, library.is_transcribing()
                    return process.call(
                        _build,
                        *(recorder.steps, recorder.weights, settings, cache, device, *wishes),
                        listener=lambda kind, *facts: _relay(bars, kind, facts),
                    )
            except worker.NoWorker as error:
                warn_unprotected(str(error))
        if settings.is_refittable:
            recorder = Recorder.replayed(recorder.steps, recorder.weights)
        with progress.interruptible(bars.report) as monitor:
            return build_plan(recorder.filled(), settings, cache, monitor)


def _relay(bars: Bars, kind: str, facts: Sequence[Any]) -> None:
    if kind == "transcript":
        library.transcribe(facts)
    else:
        bars.report(kind, *facts)


def _build(
    steps: Sequence[Step],
    weights: list[torch.Tensor],
    settings: Settings,
    cache: Cache | None,
    device: torch.device,
    shows_progress: bool,
    keeps_log: bool,
) -> bytes:
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    monitor = progress.monitor(worker.notify, lambda: True) if shows_progress else None
    with on_device, library.transcript() as lines:
        try:
            return build_plan(Definition.replayed(steps, weights), settings, cache, monitor)
        finally:
            weights.clear()
            release_host_memory()
            if keeps_log:
                worker.notify("transcript", *lines)
