"""`LayerProfile`: the times of TensorRT's layers, traced back to the user's modules."""

import collections
import json
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trtcompile.artifact.report import new_table, render
from trtcompile.errors import TrtCompileError

#: What `translate` writes: "op | module | source". TensorRT joins these with control characters.
_METADATA = re.compile(r"([\w.]+) \| ([^|\x00-\x1f]*?) \| ([^\x00-\x1f]*)")
#: A layer's name: "module.node/kind_7".
_NAME = re.compile(r"(?:([\w.]+)\.)?(\w+)/[a-z]\w*?_\d+")
_PROFILE_SUFFIX = re.compile(r" \[profile \d+\]")
_ROWS = 20


class Origin(NamedTuple):
    """An op of the model. `module` is as in `named_modules`, so it is empty for the root."""

    op: str
    module: str
    source: str


@dataclass(frozen=True)
class Layer:
    """A kernel or layer of an engine, and the ops that TensorRT fused into it."""

    engine: str
    name: str
    microseconds: float
    origins: tuple[Origin, ...]


class Measurement(NamedTuple):
    """What TensorRT says about one engine."""

    engine: str
    #: The JSON of its inspector.
    description: str
    #: For each run, the name and the milliseconds of each layer.
    runs: Sequence[Sequence[tuple[str, float]]]


@dataclass(frozen=True)
class LayerProfile:
    """Where a call spends its time inside engines. `str()` is a table."""

    #: In execution order, each with the median of its times.
    layers: tuple[Layer, ...]

    @property
    def microseconds(self) -> float:
        return sum(layer.microseconds for layer in self.layers)

    @property
    def modules(self) -> dict[str, float]:
        """Microseconds by module, without its children, slowest first.

        A fused layer's time is shared equally among its ops.
        """
        times: dict[str, float] = collections.defaultdict(float)
        for layer in self.layers:
            for origin in layer.origins:
                times[origin.module] += layer.microseconds / len(layer.origins)
        return dict(sorted(times.items(), key=lambda item: -item[1]))

    @property
    def attributed(self) -> float:
        """The share of the time that belongs to some module."""
        return self._share(sum(self.modules.values()))

    def save_trace(self, path: str | os.PathLike) -> None:
        """Writes a Chrome trace, with the layers end to end on one track and modules on another."""
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": track, "args": {"name": name}}
            for track, name in enumerate(("layers", "modules"))
        ]
        start = 0.0
        for layer in self.layers:
            span = {"ph": "X", "cat": layer.engine, "pid": 0, "ts": start}
            span |= {"dur": layer.microseconds, "args": {"ops": [*map(" | ".join, layer.origins)]}}
            events.append(span | {"tid": 0, "name": layer.name})
            events.append(span | {"tid": 1, "name": _owners(layer)})
            start += layer.microseconds
        try:
            Path(path).write_text(json.dumps({"traceEvents": events}))
        except OSError as error:
            raise TrtCompileError(f"Cannot write the trace to {path}: {error.strerror}.") from None

    def __str__(self) -> str:
        # Repeated blocks are summed, or a deep model's table would be one row many times over.
        blocks: dict[str, float] = collections.defaultdict(float)
        for module, time in self.modules.items():
            blocks[re.sub(r"(?<=\.)\d+(?=\.)", "*", module) or "(model)"] += time
        modules = new_table("module", "us", "share")
        for name, time in sorted(blocks.items(), key=lambda item: -item[1])[:_ROWS]:
            modules.add_row(name, *self._figures(time))
        layers = new_table("layer", "us", "share", "modules")
        for layer in sorted(self.layers, key=lambda layer: -layer.microseconds)[:_ROWS]:
            layers.add_row(layer.name[:70], *self._figures(layer.microseconds), _owners(layer))
        summary = (
            f"{self.microseconds:.1f} us in {len(self.layers)} layers, "
            f"{self.attributed:.1%} of it attributed to modules. The slowest:"
        )
        return render(summary, modules, layers)

    def _share(self, time: float) -> float:
        return time / total if (total := self.microseconds) else 0.0

    def _figures(self, time: float) -> tuple[str, str]:
        return f"{time:.1f}", f"{self._share(time):.1%}"


def attribute(measurements: Sequence[Measurement]) -> LayerProfile:
    return LayerProfile(tuple(layer for each in measurements for layer in _layers(each)))


def _layers(measurement: Measurement) -> Iterator[Layer]:
    times = collections.defaultdict(list)
    for run in measurement.runs:
        for key, (_, milliseconds) in zip(_keys([name for name, _ in run]), run, strict=True):
            times[key].append(milliseconds * 1000)
    entries = _entries(measurement.description)
    keys = _keys([str(entry.get("Name", "")) for entry in entries])
    if len(keys) == len(times) and times.keys().isdisjoint(keys):
        keys = list(times)  # named differently, but both are in execution order
    metadata = {key: str(x.get("Metadata", "")) for key, x in zip(keys, entries, strict=True)}
    for key, samples in times.items():
        origins = _origins(key[0], metadata.get(key, ""))
        yield Layer(measurement.engine, key[0], statistics.median(samples), origins)


def _keys(names: list[str]) -> list[tuple[str, int]]:
    """Kernels are named after what they compute, so a name needs its number of occurrence."""
    seen: collections.Counter[str] = collections.Counter()
    keys = []
    for name in (_PROFILE_SUFFIX.sub("", name) for name in names):
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _entries(description: str) -> list[dict[str, Any]]:
    try:
        layers = json.loads(description, strict=False)["Layers"]  # separators come unescaped
    except (ValueError, LookupError, TypeError):
        return []
    return [layer if isinstance(layer, dict) else {"Name": layer} for layer in layers]


def _origins(name: str, metadata: str) -> tuple[Origin, ...]:
    if "ForeignNode" in name:
        return ()  # a whole subgraph timed as one, which says nothing about its parts
    found = [Origin(*fields) for fields in _METADATA.findall(metadata)]
    return tuple(found or dict.fromkeys(Origin(op, path, "") for path, op in _NAME.findall(name)))


def _owners(layer: Layer) -> str:
    return ", ".join(dict.fromkeys(x.module or "(model)" for x in layer.origins)) or "(unknown)"
