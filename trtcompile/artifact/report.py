"""`Report`: what ran where, and why."""

import collections
import dataclasses
import io
import json
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from trtcompile.profiles.input import CORNERS, ShapeRange
from trtcompile.profiles.table import InputSpec, ProfileTable


@dataclass(frozen=True)
class Fallback:
    """An op that stayed in PyTorch."""

    op: str
    reason: str
    source: str


@dataclass(frozen=True)
class Repair:
    """A fault that the compiler found in an engine, and what it changed."""

    ops: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"With {self.ops}, {self.problem.rstrip('.')}. Now, {self.remedy}."


@dataclass(frozen=True)
class Tuning:
    """What was timed at the optimum of one profile."""

    profile: str
    #: For each candidate its description, and its microseconds or else why it has none.
    candidates: tuple[tuple[str, float | str], ...]
    #: The index of the one that serves this optimum.
    kept: int
    #: How much of that one's time is spent in engines.
    tensorrt_share: float


@dataclass(frozen=True)
class EngineSummary:
    name: str
    num_ops: int
    plan_bytes: int | None  # None in a dry run
    table: ProfileTable
    #: As in `EngineArtifact`. A compiled module fills it in.
    checked_on: str = ""
    #: How many fixed profiles follow the declared ones in the plan.
    num_fixed: int = 0


@dataclass(frozen=True)
class Report:
    """`str()` gives tables. A compiled module adds the runtime that serves it."""

    engines: tuple[EngineSummary, ...]
    fallbacks: tuple[Fallback, ...]
    #: The library, the GPUs and the precision that the engines were built for, in words.
    target: str = ""
    repairs: tuple[Repair, ...] = ()
    #: Why the model has more than one program, if it has.
    variants: tuple[str, ...] = ()
    tunings: tuple[Tuning, ...] = ()
    #: The buffers and inputs that no engine writes in place. A compiled module fills it in.
    copied: tuple[str, ...] = ()
    runtime: str = ""
    runtime_reason: str = ""
    #: The ops that were quantized, or were to be, but compute in floats.
    in_floats: tuple[Fallback, ...] = ()

    @property
    def fallback_ops(self) -> list[str]:
        """The name of each op that stayed in PyTorch, in the order of the graph."""
        return [fallback.op for fallback in self.fallbacks]

    def to_json(self) -> str:
        """All of the report, with the keys that docs/debugging.md lists."""
        document = {
            "target": self.target,
            "runtime": self.runtime,
            "runtime_reason": self.runtime_reason,
            "engines": list(map(_engine_json, self.engines)),
            "fallbacks": list(map(dataclasses.asdict, self.fallbacks)),
            "in_floats": list(map(dataclasses.asdict, self.in_floats)),
            "repairs": list(map(dataclasses.asdict, self.repairs)),
            "variants": self.variants,
            "copied": self.copied,
            "tuning": list(map(_tuning_json, self.tunings)),
        }
        return json.dumps(document, indent=2)

    def __str__(self) -> str:
        summary = (
            f"{sum(engine.num_ops for engine in self.engines)} ops in {len(self.engines)} "
            f"engine(s), {len(self.fallbacks)} in PyTorch."
            + (f" Runtime: {self.runtime} ({self.runtime_reason})." if self.runtime else "")
            + (f"\nBuilt with {self.target}." if self.target else "")
        )
        tables = list(map(_engine_table, self.engines))
        for title, ops in (("in PyTorch", self.fallbacks), ("in floats", self.in_floats)):
            if ops:
                tables.append(table := new_table(title, "calls", "reason", "source"))
                for fallback, count in collections.Counter(ops).items():
                    table.add_row(fallback.op, str(count), fallback.reason, fallback.source)
        tables += map(_tuning_table, self.tunings)
        checks = [
            f"{engine.name} matched PyTorch on {engine.checked_on}."
            for engine in self.engines
            if engine.checked_on
        ]
        if self.copied:
            checks.append(f"Each call copies these whole to update them: {', '.join(self.copied)}.")
        return render(summary, *checks, *map(str, self.repairs), *self.variants, *tables)


def new_table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def render(*parts: str | Table) -> str:
    """As plain text, wherever the program runs."""
    plain: Any = dict.fromkeys(("markup", "emoji", "force_terminal", "force_jupyter"), False)
    console = Console(file=(text := io.StringIO()), width=200, **plain)
    for part in parts:
        console.print(part)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())


def _engine_table(engine: EngineSummary) -> Table:
    size = "not built" if engine.plan_bytes is None else f"{engine.plan_bytes / 1e6:.1f} MB"
    size += f", {engine.num_fixed} fixed shape(s)" if engine.num_fixed else ""
    profiles = [f"{i} {name or ''}" for i, name in enumerate(engine.table.names)]
    table = new_table(f"{engine.name}: {engine.num_ops} ops, {size}", "type", *profiles)
    for spec in engine.table.inputs:
        table.add_row(spec.name, _type(spec), *(_shapes(spec, axes) for axes in spec.ranges))
    return table


def _tuning_table(tuning: Tuning) -> Table:
    table = new_table(f"tried for {tuning.profile}", "µs", "")
    for index, (description, result) in enumerate(tuning.candidates):
        kept = f"kept: {tuning.tensorrt_share:.0%} of it in TensorRT" * (index == tuning.kept)
        cells = ("", result) if isinstance(result, str) else (f"{result:.0f}", kept)
        table.add_row(description, *cells)
    return table


def _tuning_json(tuning: Tuning) -> dict[str, Any]:
    candidates = [
        {"description": description, "problem" if isinstance(result, str) else "us": result}
        for description, result in tuning.candidates
    ]
    return dataclasses.asdict(tuning) | {"candidates": candidates}


def _shapes(spec: InputSpec, axes: ShapeRange) -> str:
    form = "({})" if spec.dtype else "{}"
    allowed = form.format(", ".join(map(str, axes)))
    best = form.format(", ".join(str(axis.opt) for axis in axes))
    return allowed if allowed == best else f"{allowed} opt {best}"


def _type(spec: InputSpec) -> str:
    return str(spec.dtype).removeprefix("torch.") if spec.dtype else "int"


def _engine_json(engine: EngineSummary) -> dict[str, Any]:
    def corners(axes: ShapeRange) -> dict[str, list[int]]:
        return {f"{key}_shape": [getattr(axis, key) for axis in axes] for key in CORNERS}

    inputs = [
        {"name": spec.name, "dtype": _type(spec), "profiles": list(map(corners, spec.ranges))}
        for spec in engine.table.inputs
    ]
    about: dict[str, Any] = {"num_ops": engine.num_ops, "plan_bytes": engine.plan_bytes}
    about |= {"checked_on": engine.checked_on or None, "fixed_shapes": engine.num_fixed}
    return {"name": engine.name, **about, "profiles": engine.table.names, "inputs": inputs}
