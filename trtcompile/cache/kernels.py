"""Carries the kernels that TensorRT-RTX compiles for a plan from one process to the next."""

import logging
import os
from collections.abc import Callable

import xxhash

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.cache.store import Cache, key

log = logging.getLogger(__name__)


class KernelEntry:
    """One plan's entry in the cache. `target` is all else that its kernels depend on."""

    def __init__(self, store: Cache, engine: EngineArtifact, target: object) -> None:
        self._store, self._process = store, os.getpid()
        self._name = key("kernels", engine.family or xxhash.xxh128_hexdigest(engine.plan), target)
        self._checksum = b""

    def read(self) -> bytes:
        kernels = self._store.get(self._name) or b""
        self._checksum = xxhash.xxh128_digest(kernels)
        return kernels

    def update(self, compiled_kernels: Callable[[], bytes]) -> None:
        if os.getpid() != self._process:  # CUDA does not survive a fork
            return
        try:
            kernels = compiled_kernels()
        except Exception:  # as after a fault on the GPU, which the caller has heard of already
            log.debug("Could not read the compiled kernels", exc_info=True)
            return
        if kernels and (checksum := xxhash.xxh128_digest(kernels)) != self._checksum:
            self._store.put(self._name, kernels)
            self._checksum = checksum
