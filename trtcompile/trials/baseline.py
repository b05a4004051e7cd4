"""`Baseline`: PyTorch's results for one call, and how far from them a right engine may be.

That distance depends on the model, so it is measured: the ops run again with a random error of
the size of rounding added to each. The typical effect of that sets the tolerance. An element that
it moves much further is ill-conditioned, masked out, or follows a tie, and is not compared.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtcompile.artifact.checks import Excerpt, Tolerance, relative_errors
from trtcompile.target.target import Precision
from trtcompile.trials.compare import difference, typical_size
from trtcompile.trials.indices import BadIndex
from trtcompile.trials.jitter import Jitter, precision_of

#: An element may be off by this many units in its last place, or by this many typical errors.
_ULPS, _TYPICAL_ERRORS = 4, 16
#: The size of the errors in each run. Larger ones find more of the choices that rounding can tip.
_AMPLITUDES = (1, 1, 2, 2, *[4] * 12)
#: How many elements of all outputs together a saved check holds.
_EXCERPT_ELEMENTS = 96


class _Output:
    """One result, flattened, with the elements that rounding leaves in place."""

    def __init__(self, expected: torch.Tensor, allowed: Precision) -> None:
        self.like, self.values = expected, _flat(expected)
        is_float = self.values.is_floating_point() and bool(self.values.numel())
        self.stable = ~self.values.isnan()
        self.scale = typical_size(self.values) if is_float else 0.0
        self.relative = _ULPS * precision_of(None, self.values, allowed) if is_float else 0.0

    def learn(self, plain: torch.Tensor, noisy: torch.Tensor, run: int) -> None:
        if noisy.shape != plain.shape:  # a tipped choice changed a size
            self.stable.zero_()
            return
        errors = relative_errors(_flat(noisy), _flat(plain), self.scale)
        if not run and len(moved := errors[(errors > 0) & errors.isfinite()]):
            typical = _TYPICAL_ERRORS * moved.median().item()
            # If all that moved did so by this much, those were jumps and not rounding.
            self.relative = max(self.relative, typical if typical < 1 else 0)
        self.stable &= errors <= self.relative * _AMPLITUDES[run] / 2

    @property
    def unstable_share(self) -> float:
        return 1 - int(self.stable.sum()) / len(self.stable) if len(self.stable) else 0.0

    def violation(self, actual: torch.Tensor) -> str | None:
        if (actual.dtype, actual.shape) != (self.like.dtype, self.like.shape):
            return difference(actual, self.like, 0)
        # Where many elements can tip, a few that can will not have shown it.
        tolerance = Tolerance(self.relative, self.scale, outliers=self.unstable_share / 50)
        ours = _flat(actual.to(self.values.device))
        return tolerance.violation(ours[self.stable], self.values[self.stable])

    def excerpt(self, count: int) -> Excerpt:
        stable = self.stable.nonzero().flatten()
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randint(
            len(stable) or 1, (count * bool(len(stable)),), generator=generator, device="cpu"
        )
        positions = stable[drawn.unique().to(stable.device)]
        return Excerpt(
            tuple(self.like.shape),
            tuple(positions.tolist()),
            tuple(self.values[positions].tolist()),
            Tolerance(self.relative, self.scale, outliers=1 / 32),
        )


class Baseline:
    """`run(jitter)` computes `plain` again with those errors. By default `plain` is expected."""

    def __init__(
        self,
        plain: Sequence[Any],
        run: Callable[[Jitter], Sequence[Any]],
        allowed: Precision,
        device: torch.device,
        expected: Sequence[Any] | None = None,
    ) -> None:
        self._plain, self._run, self._allowed, self._device = plain, run, allowed, device
        self._expected = plain if expected is None else expected
        self._outputs = {
            index: _Output(x, allowed) for index, x in enumerate(self._expected) if _is_dense(x)
        }
        self._runs = 0
        self._run_again()

    @property
    def is_informative(self) -> bool:
        """False if most of some result is NaN or unstable, as for the logarithm of noise."""
        return all(output.unstable_share < 0.4 for output in self._outputs.values())

    def violation(self, actual: Sequence[Any]) -> str | None:
        """How the first result differs that does so by more than rounding explains."""
        while (found := self._first_violation(actual)) and self._run_again():
            pass
        return found

    def excerpts(self, can_tip: bool) -> tuple[Excerpt, ...]:
        """For a check elsewhere, which cannot make more runs when in doubt."""
        if can_tip or any(output.unstable_share > 0.01 for output in self._outputs.values()):
            while self._run_again():
                pass
        count = max(_EXCERPT_ELEMENTS // len(self._outputs), 4)
        return tuple(output.excerpt(count) for output in self._outputs.values())

    def _first_violation(self, actual: Sequence[Any]) -> str | None:
        for index, (ours, theirs) in enumerate(zip(actual, self._expected, strict=True)):
            is_measured = index in self._outputs and torch.is_tensor(ours)
            found = (
                self._outputs[index].violation(ours)
                if is_measured
                else difference(ours, theirs, _ULPS)
            )
            if found:
                return found
        return None

    def _run_again(self) -> bool:
        if (run := self._runs) == len(_AMPLITUDES):
            return False
        self._runs += 1
        with contextlib.suppress(BadIndex):  # an index that is computed from floats has tipped
            noisy = self._run(Jitter(run, _AMPLITUDES[run], self._allowed, self._device))
            for index, output in self._outputs.items():
                if _is_dense(plain := self._plain[index]) and plain.shape == output.like.shape:
                    output.learn(plain, noisy[index], run)
        return True


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _flat(x: torch.Tensor) -> torch.Tensor:
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.flatten().half() if x.is_floating_point() and x.itemsize == 1 else x.flatten()
