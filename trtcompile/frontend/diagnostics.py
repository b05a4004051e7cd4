"""Tells the user where a compiled model will not do what they expect, and what to try instead."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from torch import fx

from trtcompile.artifact.report import Report
from trtcompile.caller import warn
from trtcompile.errors import TrtCompileError
from trtcompile.frontend.branches import Branch
from trtcompile.frontend.declaration import Declaration
from trtcompile.frontend.export import export
from trtcompile.frontend.original import Original
from trtcompile.frontend.recording import declared, outermost, record
from trtcompile.graph import facts, kinds, origins
from trtcompile.profiles.region import Region

#: Each submodule that is tried costs an export.
_MAX_SUBMODULES_TRIED = 16


def warn_if_training(graph: fx.Graph) -> None:
    if node := next(filter(_is_in_training_mode, facts.calls(graph)), None):
        warn(
            f"The model is in training mode, which changes what {origins.describe(node)} "
            "computes. Call model.eval() before compiling, unless you want that."
        )


def warn_of_lost_state(eager: Original, branches: Sequence[Branch]) -> None:
    """Of plain attributes that a call changes, which a trace holds as constants."""
    nodes = [node for branch in branches for node in branch.graph.nodes]
    is_repeatable = not any(facts.is_state(node) or kinds.is_random(node) for node in nodes)
    lost: set[str] = set()
    for branch in branches:
        if changes := branch.changes:
            lost |= changes.numbers
            if changes.tensors and is_repeatable and eager.remembers(branch.region):
                lost |= changes.tensors
    if lost:
        warn(
            f"The model's forward changes {', '.join(map(repr, sorted(lost)))}, but the compiled "
            "model repeats the values of its first call. Keep such state in a tensor that exists "
            "before that call, and keeps its shape."
        )


def warn_of_no_engine(report: Report) -> None:
    reasons = dict.fromkeys(f"\n- {x.op}: {x.reason}" for x in report.fallbacks)
    warn(
        "No op of this model got a TensorRT engine, so it will run no faster than before."
        + "".join(list(reasons)[:5])
    )


def traceable_submodules(eager: Original, whole: Region) -> str:
    """A sentence that names the submodules that export can trace, if the model runs and has any."""
    seen: dict[str, Any] = {}
    for inputs in eager.made_up(whole):
        with contextlib.suppress(Exception):  # the model's own, of any kind
            seen = record(eager.model, [eager.declaration.call(inputs)])
            break
    attempts = itertools.count()

    def traces(name: str) -> bool:
        if next(attempts) >= _MAX_SUBMODULES_TRIED:
            return False
        module = eager.model.get_submodule(name)
        try:
            declaration = Declaration.for_module(module, *declared(seen[name]))
            export(module, declaration, declaration.table(), eager.device)
        except TrtCompileError:
            return False
        return True

    if not (names := outermost(seen, traces)):
        return ""
    return (
        f"\nExport can trace these submodules: {', '.join(names)}. "
        "trtcompile.compile_submodules(model, calls) compiles them in place."
    )


def _is_in_training_mode(node: fx.Node) -> bool:
    named = facts.arguments(node)
    is_dropout = kinds.is_random(node) and bool(named.keys() & {"train", "dropout_p"})
    is_batch_norm = named.get("running_mean") is not None
    return bool((is_dropout and named.get("p", 1)) or (is_batch_norm and named.get("training")))
