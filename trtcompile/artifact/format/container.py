"""The file that holds a saved model, its data or a cache entry: JSON, then checksummed parts."""

import contextlib
import io
import json
import os
import secrets
import shutil
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash

from trtcompile.errors import TrtCompileError

#: What is written. Every earlier format is a subset of it.
FORMAT = 2
MAGIC = b"\x89TRTC\r\n\x1a"
#: The magic, the format and the manifest's length; their checksum follows. No format changes these.
_HEADER = struct.Struct("<8sIQ")
_CHECKSUM_BYTES = 16
_MAX_MANIFEST_BYTES = 1 << 28
_MIN_REREAD_BYTES = 32 << 20

Part = bytes | memoryview


class Unreadable(TrtCompileError):
    """The system would not give a file's bytes, which says nothing about the file."""


class Contents(NamedTuple):
    kind: str
    document: Any
    parts: list[bytes]
    #: Of the manifest, which holds those of the parts, so it stands for the whole file.
    checksum: str


class Packed:
    """A file that is ready to be written."""

    def __init__(self, kind: str, document: Any, parts: Sequence[Part] = ()) -> None:
        table = [{"bytes": len(part), "xxh128": xxhash.xxh128_hexdigest(part)} for part in parts]
        manifest = {"kind": kind, "parts": table, "document": document}
        text = json.dumps(manifest, allow_nan=False, separators=(",", ":")).encode()
        header = _HEADER.pack(MAGIC, FORMAT, len(text))
        digest = xxhash.xxh128_digest(header + text)
        self.checksum = digest.hex()
        self._chunks = [header, digest, text, *parts]

    def write_to(self, file: BinaryIO) -> None:
        for chunk in self._chunks:
            rest = memoryview(chunk)
            while rest:  # an unbuffered file may take only a part
                written = file.write(rest)
                rest = rest[written if isinstance(file, io.RawIOBase) else len(rest) :]

    def write(self, path: Path, *, durable: bool = True) -> None:
        """Replaces `path` in one step. If `durable`, a power cut cannot undo half of that."""
        temporary = path.with_name(f".{path.name[-50:]}.{secrets.token_hex(8)}.tmp")
        try:
            with temporary.open("xb") as file:
                if path.exists():
                    with contextlib.suppress(OSError):  # not every file system has modes
                        shutil.copymode(path, temporary)
                self.write_to(file)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        if durable:
            with contextlib.suppress(OSError):  # nor can every one sync a folder
                _sync_folder(path.parent)


def read(path: Path, *, parts: bool = True) -> Contents:
    """Checks every byte, and every length against the file's own before it reads that much."""
    try:
        if path.exists() and not path.is_file():  # opening a pipe would block
            raise TrtCompileError(f"{path} is not a regular file.")
        with path.open("rb") as file, well_formed(path):
            return _read(file, path, parts)
    except OSError as error:
        raise Unreadable(f"Cannot read {path}: {error.strerror}.") from None


def read_from(file: BinaryIO, name: str) -> Contents:
    """`read`, from the file's position to its end. Errors call it `name`."""
    try:
        if not (isinstance(file, io.BufferedIOBase) and file.seekable()):
            file = io.BytesIO(file.read())
        with well_formed(name):
            return _read(file, name, True)
    except (OSError, EOFError, TypeError, ValueError) as error:
        raise Unreadable(f"Cannot read bytes from {name} ({error}). Open it with 'rb'.") from None


def rereader(path: Path, part: bytes) -> Callable[[], bytes] | None:
    """A function that reads this part of the file again, even after the file has been replaced.

    It is None for a part that is too small to be worth an open file, or is no longer there.
    """
    if len(part) < _MIN_REREAD_BYTES:
        return None
    size, checksum, lock = len(part), xxhash.xxh128_hexdigest(part), threading.Lock()

    def reread() -> bytes:
        with lock:
            file.seek(offset)
            data = file.read(size)
        if xxhash.xxh128_hexdigest(data) != checksum:
            raise TrtCompileError(
                f"An engine's plan is only on the GPU and in {path}, which has been overwritten. "
                "Load or compile the model again."
            )
        return data

    with contextlib.suppress(OSError, ValueError, LookupError, struct.error):
        weakref.finalize(reread, (file := path.open("rb")).close)
        *_, length = _HEADER.unpack(file.read(_HEADER.size))
        file.seek(_CHECKSUM_BYTES, os.SEEK_CUR)
        table = json.loads(file.read(length))["parts"]
        before = table[: [entry["xxh128"] for entry in table].index(checksum)]
        offset = file.tell() + sum(entry["bytes"] for entry in before)
        return reread
    return None


@contextlib.contextmanager
def well_formed(path: Path | str) -> Iterator[None]:
    """Blames the file for what goes wrong while a manifest with a good checksum is interpreted."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as e:
        problem = f"it lacks {e}" if isinstance(e, KeyError) else e
        raise TrtCompileError(
            f"{path} does not follow format {FORMAT}: {problem}. Save the model again."
        ) from e


def typed(value: Any, *kinds: type | None) -> Any:
    """`value`, if it has exactly one of these JSON types."""
    if (None if value is None else type(value)) not in kinds:
        wanted = " or ".join(getattr(kind, "__name__", "null") for kind in kinds)
        raise TypeError(f"expected {wanted}, but found {value!r:.60}")
    return value


def index(value: Any, count: int) -> int:
    if not 0 <= typed(value, int) < count:
        raise ValueError(f"{value} is no index among {count} items")
    return value


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """The elements in row-major order, copied only if they are not so on the host already."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def _read(file: BinaryIO, path: Path | str, with_parts: bool) -> Contents:
    def damaged(problem: str) -> TrtCompileError:
        return TrtCompileError(f"{path} is {problem}. Copy it again, or save the model again.")

    start = file.tell()
    size = file.seek(0, os.SEEK_END) - start
    file.seek(start)
    header, digest = file.read(_HEADER.size), file.read(_CHECKSUM_BYTES)
    if not MAGIC.startswith(header[: len(MAGIC)]):
        hint = " Compile a .pt2 file with `trtcompile build`." * header.startswith(b"PK")
        raise TrtCompileError(f"{path} was not saved by trtcompile, or its start is damaged.{hint}")
    if len(digest) < _CHECKSUM_BYTES:
        raise damaged(f"truncated: it has only {size} bytes")
    _, version, length = _HEADER.unpack(header)
    if length > min(size - len(header + digest), _MAX_MANIFEST_BYTES):
        raise damaged(f"truncated or damaged: it has {size} bytes, and a manifest of {length}")
    text = file.read(length)
    if xxhash.xxh128_digest(header + text) != digest:
        raise damaged("damaged: its manifest fails its checksum")
    if not 1 <= version <= FORMAT:
        raise TrtCompileError(
            f"{path} has format {version}, but this trtcompile reads 1 to {FORMAT}. "
            "Upgrade trtcompile."
        )
    manifest = json.loads(text)
    table = typed(manifest["parts"], list)
    expected = file.tell() - start + sum(index(entry["bytes"], 2**63) for entry in table)
    if size != expected:
        problem = "truncated" if size < expected else "damaged"
        raise damaged(f"{problem}: it has {size} bytes instead of {expected}")
    parts = []
    for number, entry in enumerate(table if with_parts else ()):
        parts.append(file.read(entry["bytes"]))
        if xxhash.xxh128_hexdigest(parts[-1]) != entry["xxh128"]:
            raise damaged(f"damaged: part {number} fails its checksum")
    return Contents(typed(manifest["kind"], str), manifest["document"], parts, digest.hex())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
