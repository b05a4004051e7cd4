"""A folder of entries that processes share without locks, and that stays below a size."""

import contextlib
import functools
import logging
import os
import platform
import re
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from trtcompile.artifact.format import container
from trtcompile.errors import TrtCompileError
from trtcompile.options import Options
from trtcompile.target.library import (
    library,
)

log = logging.getLogger(__name__)

DEFAULT_MAX_BYTES = 10 * 2**30
#: Nothing else is ever deleted, since `cache_dir` may be a folder that holds other files.
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{32}\.cache")
_UNFINISHED = re.compile(rf"\.{_ENTRY.pattern}\.[0-9a-f]+\.tmp")
_ABANDONED_AFTER_SECONDS = 3600


def key(kind: str, *facts: object) -> str:
    """The name of the entry that depends on these facts, each of which has a complete `repr`."""
    text = repr((library(), platform.system(), platform.machine(), facts))
    return f"{kind}-{xxhash.xxh128_hexdigest(text.encode())}.cache"


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


@dataclass(frozen=True)
class Cache:
    """No failure of the disk is an error here: the caller then does the work again."""

    folder: Path
    max_bytes: int

    @classmethod
    def of(cls, options: Options) -> "Cache | None":
        """The cache that the options and the environment ask for, if any."""
        switch = os.environ.get("TRTCOMPILE_CACHE", "").lower()
        if not options.cache or switch in ("0", "false", "no", "off"):
            return None
        limit = os.environ.get("TRTCOMPILE_CACHE_MAX_BYTES") or str(DEFAULT_MAX_BYTES)
        if not limit.isdecimal():
            _warn_once(f"Ignoring TRTCOMPILE_CACHE_MAX_BYTES={limit}, which is not a whole number.")
            limit = str(DEFAULT_MAX_BYTES)
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trtcompile")
        folder = options.cache_dir or os.environ.get("TRTCOMPILE_CACHE_DIR") or default
        try:
            return cls(Path(folder).expanduser().absolute(), int(limit))
        except RuntimeError:
            _warn_once("Not caching, for lack of a home folder. Set TRTCOMPILE_CACHE_DIR.")
            return None

    def get(self, name: str) -> bytes | None:
        path = self.folder / name
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(path)
        try:
            contents = container.read(path)
            if (contents.kind, contents.document, len(contents.parts)) != ("cache", name, 1):
                raise TrtCompileError(f"{path} holds another entry.")
        except container.Unreadable:  # an ordinary miss, or a passing error of the system
            return None
        except TrtCompileError as error:
            with contextlib.suppress(OSError):
                path.unlink()
                log.warning("Dropped a damaged cache entry: %s", error)
            return None
        return contents.parts[0]

    def put(self, name: str, value: bytes) -> None:
        if len(value) > self.max_bytes:
            return
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # entries are executable
            # The checksums catch what a power cut leaves behind.
            container.Packed("cache", name, [value]).write(self.folder / name, durable=False)
            self._trim()
        except OSError as error:
            _warn_once(
                f"Cannot write to the cache in {self.folder}: {error.strerror}. "
                "Set TRTCOMPILE_CACHE_DIR to another folder, or TRTCOMPILE_CACHE=0."
            )

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """The one used last comes first."""
        return sorted(self._files(_ENTRY), key=lambda entry: -entry[1].st_mtime_ns)

    def _trim(self) -> None:
        total = 0
        for path, status in self.entries():
            if (total := total + status.st_size) > self.max_bytes:
                path.unlink(missing_ok=True)
        for path, status in self._files(_UNFINISHED):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                path.unlink(missing_ok=True)

    def _files(self, pattern: re.Pattern[str]) -> list[tuple[Path, os.stat_result]]:
        found = []
        for path in self.folder.glob("*"):
            if pattern.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # another process removed it
                    found.append((path, path.stat()))
        return found


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)
