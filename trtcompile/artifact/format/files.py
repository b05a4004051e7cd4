"""A saved model's one or two files."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from trtcompile.artifact.format import container
from trtcompile.artifact.format.container import typed
from trtcompile.errors import TrtCompileError


def read(path: Path) -> tuple[Any, list[bytes]]:
    """A saved model's document and parts, checked for damage but not interpreted."""
    model = _model(container.read(path), path)
    with container.well_formed(path):
        if (data_path := _data_path(path, model.document)) is None:
            return model.document, model.parts
        expected = model.document["data"]["checksum"]
    if not os.path.lexists(data_path):
        raise TrtCompileError(
            f"{path} keeps its engines in {data_path.name}, which is missing. "
            "Put that file in the same folder."
        )
    if container.read(data_path, parts=False).checksum == expected:
        data = container.read(data_path)
        if data.checksum == expected:  # still
            return model.document, data.parts
    raise TrtCompileError(
        f"{data_path} is not the data file that {path.name} was saved with. Copy the two together."
    )


def read_from(file: BinaryIO, name: str) -> tuple[Any, list[bytes]]:
    model = _model(container.read_from(file, name), name)
    if isinstance(model.document, dict) and "data" in model.document:
        raise TrtCompileError(f"{name} keeps its engines in a second file. Load it by its path.")
    return model.document, model.parts


def write(path: Path, document: Any, parts: list[container.Part], external: bool) -> None:
    """With `external`, the parts go into a data file beside `path`."""
    old_data = data_path = None
    with contextlib.suppress(TrtCompileError), container.well_formed(path):
        old_data = _data_path(path, container.read(path, parts=False).document)
    if not external:
        container.Packed("model", document, parts).write(path)
    else:
        # Two files cannot be replaced in one step, so new data takes a new name.
        data = container.Packed("data", None, parts)
        data_path = path.with_name(f"{path.name}.{data.checksum[:16]}.data")
        existed = data_path.exists()
        data.write(data_path)
        try:
            pointer = {"name": data_path.name, "checksum": data.checksum}
            container.Packed("model", document | {"data": pointer}).write(path)
        except OSError:
            if not existed:
                data_path.unlink()
            raise
    # If `path` was copied from another model's file, the data is that model's.
    own = re.escape(path.name) + r"\.[0-9a-f]{16}\.data"
    if old_data and old_data != data_path and re.fullmatch(own, old_data.name):
        with contextlib.suppress(OSError):
            old_data.unlink()


def holding_parts(path: Path, document: Any) -> Path:
    return _data_path(path, document) or path


def _model(contents: container.Contents, name: Path | str) -> container.Contents:
    if contents.kind != "model":
        raise TrtCompileError(f"{name} is a {contents.kind} file. Load the model's own file.")
    return contents


def _data_path(path: Path, document: Any) -> Path | None:
    if "data" not in document:
        return None
    name = typed(document["data"]["name"], str)
    if not re.fullmatch(r"[^/\\\0]{1,250}\.data", name):
        raise ValueError(f"{name!r} is not the name of a data file in the same folder")
    return path.with_name(name)
