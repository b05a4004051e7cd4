"""Chooses between TensorRT-RTX and standard TensorRT. A process can hold only one of them."""

import importlib
import importlib.util
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch

from trtcompile.errors import TrtCompileError

RTX, STANDARD = "TensorRT-RTX", "TensorRT"
VARIABLE = "TRTCOMPILE_TENSORRT"

#: A GPU's compute capability, as in (9, 0).
Capability = tuple[int, int]


class _Package(NamedTuple):
    module: str
    oldest: tuple[int, int]
    requirement: str


_PACKAGES = {
    RTX: _Package("tensorrt_rtx", (1, 6), "tensorrt-rtx>=1.6,<1.7"),
    STANDARD: _Package("tensorrt", (10, 15), "tensorrt>=10.15"),
}


@dataclass(frozen=True)
class Library:
    """One release of TensorRT. Its `str` is how saved files and cache keys name it."""

    name: str
    version: str

    @classmethod
    def parse(cls, text: str) -> "Library":
        name, _, version = text.partition(" ")
        return cls(name, version)

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def is_rtx(self) -> bool:
        """RTX builds without a GPU, and compiles its kernels on the GPU that runs them."""
        return self.name == RTX

    @property
    def release(self) -> tuple[int, ...]:
        """Major, minor and patch. Plans run only on the release that built them."""
        return tuple(map(int, re.findall(r"\d+", self.version)[:3]))

    def shortcoming(self, gpu: Capability | None) -> str | None:
        """Why trtcompile cannot use this release on that GPU, if it cannot."""
        if self.release < (oldest := _PACKAGES[self.name].oldest):
            return f"{self} is older than {oldest[0]}.{oldest[1]}"
        if self.is_rtx and self.release >= (1, 7) and gpu == (9, 0):
            return f"{self} refuses Hopper GPUs"
        return None


class Selection(NamedTuple):
    library: Library
    module: ModuleType
    reason: str


_lock = threading.Lock()
_selection: Selection | None = None


def selection(built_by: Library | None = None) -> Selection:
    """The first call chooses. `built_by` is the library of a file that is about to be loaded."""
    global _selection
    with _lock:
        _selection = _selection or _select(built_by)
        return _selection


def preferences(
    asked: str, built_by: Library | None, gpu: Capability | None
) -> Iterator[tuple[str, str]]:
    """The libraries to try, in order, each with the reason for taking it."""
    if asked:
        names = {"rtx": RTX, "standard": STANDARD}
        if (name := names.get(asked.strip().lower())) is None:
            raise TrtCompileError(f"{VARIABLE} must be 'rtx' or 'standard', not {asked!r}.")
        yield name, f"{VARIABLE} asks for it"
        return
    if built_by and built_by.name == STANDARD:
        yield STANDARD, "it built the file that was loaded first"
    if gpu and (gpu < (7, 5) or (10, 0) <= gpu < (12, 0)):
        yield STANDARD, f"{RTX} has no target for compute capability {gpu[0]}.{gpu[1]}"
    yield RTX, "it is the tested library"
    yield STANDARD, "no other is usable"


def _select(built_by: Library | None) -> Selection:
    # Asking for the GPU starts CUDA, which a server that forks must not do without need.
    has_choice = importlib.util.find_spec(_PACKAGES[STANDARD].module) is not None
    gpu = torch.cuda.get_device_capability() if has_choice and torch.cuda.is_available() else None
    problems: dict[str, str] = {}
    for name, reason in preferences(os.environ.get(VARIABLE, ""), built_by, gpu):
        package = _PACKAGES[name]
        try:
            module = importlib.import_module(package.module)
            library = Library(name, module.__version__)
        except (ImportError, AttributeError, OSError) as error:
            problem = f"{name} is not properly installed ({error})"
        else:
            if (shortcoming := library.shortcoming(gpu)) is None:
                return Selection(library, module, "; ".join([reason, *problems.values()]))
            problem = shortcoming
        problems[name] = problem
    requirement = _PACKAGES[RTX if RTX in problems else STANDARD].requirement
    raise TrtCompileError(f"{'; '.join(problems.values())}. Run: pip install '{requirement}'")
