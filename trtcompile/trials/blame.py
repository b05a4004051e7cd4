"""Finds the fewest ops of a stage that fail as an engine of their own."""

import dataclasses
import logging
from collections.abc import Sequence

import torch
from torch import fx

from trtcompile.artifact.choices import Choices
from trtcompile.compiler.engines import Draft
from trtcompile.compiler.job import Job
from trtcompile.errors import TrtCompileError
from trtcompile.partition.split import Stage
from trtcompile.runtime.isolation import isolated
from trtcompile.trials.checking import compare
from trtcompile.trials.probes import Probe

log = logging.getLogger(__name__)


class Suspect:
    """A stage that failed. Its parts are tried on the operands that PyTorch computes for them.

    So no part is blamed for an error that it was handed. With no `calls`, they are only built.
    """

    def __init__(self, job: Job, stage: Stage, calls: Sequence[Probe]) -> None:
        options = dataclasses.replace(job.options, cache=False, debug_dir=None)
        self.job, self.stage = dataclasses.replace(job, options=options), stage
        self._calls = calls

    def fails(self, ops: Sequence[fx.Node], choices: Choices) -> bool:
        if not (part := self.stage.part(ops)).outputs:
            return False
        try:
            draft = Draft(self.job, choices, part, "suspect")
            if self.job.options.dryrun:
                return False
            engine = draft.build()
            if self._calls:
                with isolated(engine, self.job.device, self.job.options) as trial:
                    cases = [(probe, probe.baseline(part)) for probe in self._calls]
                    compare(trial, part, draft.net, cases)
        except TrtCompileError as error:
            log.info("%d ops up to %s fail: %s", len(ops), ops[-1].name, error)
            return True
        except torch.OutOfMemoryError:
            log.info("%d ops up to %s do not fit in memory", len(ops), ops[-1].name)
        return False

    def smallest_part(self, choices: Choices) -> list[fx.Node]:
        """Ops that fail together, and no longer do without their first or their last."""
        calls, self._calls = self._calls, self._calls[-1:]
        ops = self._shrunk(self.stage.ops, choices)
        if ops == self.stage.ops and calls[1:]:  # the fault may need the calls before it
            self._calls = calls
            ops = self._shrunk(ops, choices)
        return ops

    def _shrunk(self, ops: list[fx.Node], choices: Choices) -> list[fx.Node]:
        # Each step keeps only ops that it has seen fail, so the result fails too.
        passing, failing = 0, len(ops)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            passing, failing = (
                (passing, middle) if self.fails(ops[:middle], choices) else (middle, failing)
            )
        ops = ops[:failing]
        needed = set(self.stage.upstream(ops[-1:]))
        if (related := [op for op in ops if op in needed]) != ops and self.fails(related, choices):
            ops = related
        # Most faults lie in the last few ops, so go back from the end in growing steps.
        passing, failing = 0, len(ops)
        while failing - passing > 1:
            count = min(2 * passing + 1, (passing + failing) // 2)
            passing, failing = (
                (passing, count) if self.fails(ops[-count:], choices) else (count, failing)
            )
        return ops[-failing:]
