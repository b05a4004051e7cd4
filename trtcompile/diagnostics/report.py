"""`Report`: what ran where, and why."""

import collections
import io
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from trtcompile.profiles.table import ProfileTable


@dataclass(frozen=True)
class Fallback:
    """An op that stayed in PyTorch."""

    op: str
    reason: str
    source: str


@dataclass(frozen=True)
class EngineSummary:
    name: str
    num_ops: int
    plan_bytes: int | None  # None in a dry run
    table: ProfileTable


@dataclass(frozen=True)
class Report:
    engines: tuple[EngineSummary, ...]
    fallbacks: tuple[Fallback, ...]
    runtime: str = ""
    runtime_reason: str = ""

    @property
    def fallback_ops(self) -> list[str]:
        """The name of each op that stayed in PyTorch, in the order of the graph."""
        return [fallback.op for fallback in self.fallbacks]

    def __str__(self) -> str:
        console = Console(file=(text := io.StringIO()), width=200, markup=False, emoji=False)
        console.print(
            f"{sum(engine.num_ops for engine in self.engines)} ops in {len(self.engines)} "
            f"engine(s), {len(self.fallbacks)} in PyTorch."
            + (f" Runtime: {self.runtime} ({self.runtime_reason})." if self.runtime else "")
        )
        for engine in self.engines:
            console.print(_engine_table(engine))
        if self.fallbacks:
            table = _table("in PyTorch", "calls", "reason", "source")
            for fallback, count in collections.Counter(self.fallbacks).items():
                table.add_row(fallback.op, str(count), fallback.reason, fallback.source)
            console.print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())


def _table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def _engine_table(engine: EngineSummary) -> Table:
    size = "not built" if engine.plan_bytes is None else f"{engine.plan_bytes / 1e6:.1f} MB"
    profiles = [f"{i} {name or ''}" for i, name in enumerate(engine.table.names)]
    table = _table(f"{engine.name}: {engine.num_ops} ops, {size}", "type", *profiles)
    for spec in engine.table.inputs:
        shapes = [", ".join(map(str, axes)) for axes in spec.ranges]
        kind = str(spec.dtype).removeprefix("torch.") if spec.dtype else "int"
        table.add_row(spec.name, kind, *(f"({s})" if spec.dtype else s for s in shapes))
    return table
