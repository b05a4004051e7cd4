"""`Engine`: one TensorRT plan, with the same interface on every runtime."""

from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.errors import ProfileError
from trtcompile.profiles.pinning import PINS, Profiled
from trtcompile.profiles.table import AUTO
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.reference import Evaluate
from trtcompile.runtime.spec import EngineSpec, Executor


class Engine(Profiled):
    """A TensorRT engine of a compiled model. It touches the GPU only when first used."""

    def __init__(
        self, spec: EngineSpec, plan: bytes, placement: Placement, evaluate: Evaluate | None = None
    ) -> None:
        super().__init__()
        #: The serialized TensorRT engine.
        self.plan = plan
        self._spec, self._table, self._evaluate = spec, spec.table, evaluate
        self._kernels = b""  # those that came in a saved file
        self._pin = AUTO if placement.options.auto_select_profiles else 0
        self._place(placement)

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._table.names)

    def set_active_profile(self, index: int) -> None:
        """Pins this engine for all threads, until `auto_select_profiles` is set again."""
        if (pin := self._table.index(index)) == AUTO:
            raise ProfileError("To select by shape, set auto_select_profiles = True.")
        self._pin = pin

    @property
    def active_profile_index(self) -> int:
        """The pinned profile, or else the one used last."""
        if (pin := PINS.get().get(self, self._pin)) != AUTO:
            return pin
        return self._executor.last_profile if self._executor else 0

    @property
    def auto_select_profiles(self) -> bool:
        return PINS.get().get(self, self._pin) == AUTO

    @auto_select_profiles.setter
    def auto_select_profiles(self, enabled: bool) -> None:
        self._pin = AUTO if enabled else self.active_profile_index

    def forward(self, *inputs: Any) -> torch.Tensor | tuple[torch.Tensor, ...]:
        outputs = self._run(inputs, AUTO)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def extra_repr(self) -> str:
        names = ", ".join(spec.name for spec in self._table.inputs)
        return f"inputs=({names}), profiles={len(self._table.names)}, bytes={len(self.plan)}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_executor": None}

    def _run(self, inputs: Sequence[Any], selected: int) -> list[torch.Tensor]:
        return (self._executor or self._load()).run(inputs, self._follow(selected))

    def _follow(self, selected: int) -> int:
        """The profile that the model selected, unless this engine is pinned."""
        pin = PINS.get().get(self, self._pin)
        return selected if pin == AUTO else pin

    def _warm_up(self) -> None:
        executor = self._load()
        if self._placement.runtime == "reference":
            return
        last_profile = executor.last_profile
        for profile in range(self.num_optimization_profiles):
            shapes = [[axis.opt for axis in spec.ranges[profile]] for spec in self._table.inputs]
            inputs = [
                torch.zeros(shape, dtype=spec.dtype, device=self._placement.device)
                if spec.dtype
                else shape[0]
                for spec, shape in zip(self._table.inputs, shapes, strict=True)
            ]
            executor.run(inputs, profile)
            executor.run(inputs, profile)  # captures the CUDA graph
        executor.last_profile = last_profile
        self._placement.cache_kernels(executor)

    def _compiled_kernels(self) -> bytes:
        return (self._executor and self._executor.kernels()) or self._kernels

    def _place(self, placement: Placement) -> None:
        self._placement = placement
        self._executor: Executor | None = None

    def _load(self) -> Executor:
        with self._placement.lock:
            if self._executor is None:
                self._executor = self._placement.executor(
                    self._spec, self.plan, self._kernels, self._evaluate
                )
            return self._executor
