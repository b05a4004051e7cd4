"""Keeps beside each cached engine what its trial found, so that none is tried twice."""

import dataclasses
import json

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.format import checks, tables
from trtcompile.artifact.report import Repair
from trtcompile.cache.kernels import KernelEntry
from trtcompile.cache.store import Cache, key
from trtcompile.compiler.engines import Draft
from trtcompile.runtime import cuda
from trtcompile.trials.checking import is_live


class Verdict:
    """The entry of one draft. It holds either the checks of an engine that passed, or a repair."""

    def __init__(self, draft: Draft) -> None:
        job, options = draft.job, draft.job.options
        self._job = job
        # `verify=True` and a build log both ask for the work to be done.
        is_reusable = draft.key and not options.verify and options.debug_dir is None
        self._cache = Cache.of(options) if is_reusable else None
        machine = None if job.runs_on_reference else cuda.describe(job.device)
        ops = [node.format_node() for node in draft.stage.calls]  # what the network should compute
        mode = options.verify, is_live(job), options.specialize_kernels
        self._name = key("verdict", draft.key, ops, machine, mode)
        self._found = json.loads((self._cache and self._cache.get(self._name)) or b"{}")

    def repair(self) -> tuple[Choices, Repair] | None:
        if "repair" not in self._found:
            return None
        change = tables.decode_choices(self._found["choices"])
        is_barred = change.in_torch and self._job.options.require_full_compilation
        return None if is_barred else (change, Repair(*self._found["repair"]))

    def passed(self, engine: EngineArtifact) -> EngineArtifact | None:
        if "checks" not in self._found:
            return None
        found = tuple(checks.decode(data, engine.spec) for data in self._found["checks"])
        return dataclasses.replace(engine, checks=found, checked_on=self._found["checked_on"])

    def note_repair(self, change: Choices, repair: Repair) -> None:
        self._put(choices=tables.encode_choices(change), repair=dataclasses.astuple(repair))

    def note_pass(self, engine: EngineArtifact) -> None:
        self._put(checks=list(map(checks.encode, engine.checks)), checked_on=engine.checked_on)
        if self._cache and engine.kernels:
            machine = cuda.describe(self._job.device), self._job.options.specialize_kernels
            KernelEntry(self._cache, engine, machine).update(lambda: engine.kernels)

    def _put(self, **found: object) -> None:
        if self._cache:
            self._cache.put(self._name, json.dumps(found).encode())
