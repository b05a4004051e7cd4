"""Writes what `debug_dir` asks for: each stage's graph, each build's log, and the report."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from trtcompile.artifact.report import Report
from trtcompile.errors import TrtCompileError
from trtcompile.graph import facts, origins
from trtcompile.partition.split import Stage
from trtcompile.target.library import (
    transcript,
)


class Dump:
    """Takes a new subfolder, since `torch.compile` may compile many graphs with one option."""

    def __init__(self, root: str | os.PathLike | None) -> None:
        self._folder = None
        if root is not None:
            with _writing():
                self._folder = _new_folder(Path(root).expanduser())

    def write(self, name: str, text: str) -> None:
        if self._folder:
            with _writing():
                (self._folder / name).write_text(text + "\n", encoding="utf-8")

    def report(self, report: Report) -> None:
        if self._folder:
            self.write("report.json", report.to_json())

    def graph(self, name: str, stage: Stage) -> None:
        if not self._folder:
            return
        lines = [f"input %{node.name}: {facts.types(node)}" for node in stage.inputs]
        for node in stage.calls:
            origin = f"{origins.module_path(node)} {origins.source_line(node)}".strip()
            lines.append(f"{node.format_node()}  # {facts.types(node)} {origin}")
        lines += [f"output %{node.name}" for node in stage.outputs]
        self.write(f"{name}.graph.txt", "\n".join(lines))

    @contextlib.contextmanager
    def build_log(self, name: str) -> Iterator[None]:
        if not self._folder:
            yield
            return
        with transcript() as lines:
            try:
                yield
            finally:
                self.write(f"{name}.build.log", "\n".join(lines))


def _new_folder(root: Path) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (folder := root / f"graph_{number}").mkdir()
            break
    return folder


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrtCompileError(f"Cannot write to debug_dir: {error}. Name another folder.") from None
