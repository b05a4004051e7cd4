"""`Target`: all that a compilation depends on, beside the model and the choices."""

import os
from collections.abc import Collection
from dataclasses import dataclass

import torch

from trtcompile.errors import TrtCompileError
from trtcompile.target.library import library, named_gpus
from trtcompile.target.quirks import Quirk
from trtcompile.target.selection import Capability, Library

IGNORE_VARIABLE = "TRTCOMPILE_IGNORE_QUIRKS"
TURING = "7.5"

#: torch has the name, but no stub for it and no arithmetic.
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
#: The oldest GPUs for which TensorRT builds matmuls with weights of each quantized type.
_OLDEST_GPU = {torch.int8: (7, 5), INT4: (8, 0), torch.float8_e4m3fn: (8, 9)}


@dataclass(frozen=True)
class Precision:
    """The shortcuts that torch's flags allow a kernel."""

    tf32_matmul: bool
    tf32_convolution: bool
    float16_accumulation: bool
    #: The half types whose split-K partial sums may be rounded to that type.
    rounded_partial_sums: tuple[torch.dtype, ...]

    @classmethod
    def current(cls) -> "Precision":
        matmul = torch.backends.cuda.matmul
        reductions = {
            torch.float16: matmul.allow_fp16_reduced_precision_reduction,
            torch.bfloat16: matmul.allow_bf16_reduced_precision_reduction,
        }
        return cls(
            matmul.fp32_precision == "tf32",
            torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
            matmul.allow_fp16_accumulation,
            tuple(dtype for dtype, allowed in reductions.items() if allowed),
        )


@dataclass(frozen=True)
class Target:
    """The library, the GPUs and the precision to compile for, each read once."""

    library: Library
    #: The GPUs that the user named, as in "8.6". With none, the library chooses.
    compute_capabilities: tuple[str, ...]
    #: The one kind of GPU that the engines will run on, or None if they may run on others.
    gpu: Capability | None
    precision: Precision
    #: The quirks whose workarounds are off, to find out whether they are still needed.
    ignored: frozenset[Quirk]

    @classmethod
    def for_building(cls, device: torch.device, compute_capabilities: Collection[str]) -> "Target":
        for name in compute_capabilities:
            if name not in (known := named_gpus()):
                choices = ", ".join(map(repr, known)) or "only the GPU that it runs on"
                raise TrtCompileError(
                    f"compute_capabilities holds {name!r}, but {library()} builds for {choices}. "
                    "Leave the option out for the default targets."
                )
        if not compute_capabilities and library().is_rtx and _capability(device) == (7, 5):
            compute_capabilities = (TURING,)  # which the default targets leave out
        is_current = "current" in compute_capabilities
        if is_current and (len(compute_capabilities) > 1 or not torch.cuda.is_available()):
            raise TrtCompileError(
                "The compute capability 'current' needs a GPU, and must stand alone."
            )
        # A plan for named GPUs may still load on a later one, so it keeps that one's workarounds.
        gpu = _capability(device) if is_current or not library().is_rtx else None
        return cls(library(), tuple(compute_capabilities), gpu, Precision.current(), _ignored())

    @classmethod
    def for_running(cls, device: torch.device) -> "Target":
        return cls(library(), (), _capability(device), Precision.current(), _ignored())

    @property
    def may_have_tf32(self) -> bool:
        """Turing has neither TF32 nor bfloat16."""
        return set(self.compute_capabilities) != {TURING} and self.gpu != (7, 5)

    def has(self, quirk: Quirk) -> bool:
        """Whether to take the quirk's workaround."""
        return quirk not in self.ignored and quirk.affects(self.library, self.gpu)

    def weight_types(self, device: torch.device) -> list[torch.dtype]:
        """The quantized types that all of the named GPUs have, or else the model's own GPU."""
        gpu = self._oldest_gpu(device)
        return [dtype for dtype, oldest in _OLDEST_GPU.items() if gpu is None or gpu >= oldest]

    def check_types(self, dtypes: Collection[object], device: torch.device, subject: str) -> None:
        present = self.weight_types(device)
        if lacking := [dtype for dtype in _OLDEST_GPU if dtype in dtypes and dtype not in present]:
            needed, found = _OLDEST_GPU[lacking[0]], self._oldest_gpu(device) or ()
            raise TrtCompileError(
                f"{subject} {lacking[0]}, which needs compute capability {needed[0]}.{needed[1]}, "
                f"but the target GPU has {'.'.join(map(str, found))}. Use a type that it has "
                f"({', '.join(map(str, present))}), or name later GPUs in compute_capabilities."
            )

    def _oldest_gpu(self, device: torch.device) -> Capability | None:
        named = [name.split(".") for name in self.compute_capabilities if name != "current"]
        return min(((int(a), int(b)) for a, b in named), default=None) or _capability(device)

    def __str__(self) -> str:
        gpus = ", ".join(self.compute_capabilities) or "default"
        flags = {
            "TF32 matmuls": self.precision.tf32_matmul,
            "TF32 convolutions": self.precision.tf32_convolution,
            "float16 accumulation": self.precision.float16_accumulation,
            "half-precision partial sums": self.precision.rounded_partial_sums,
        }
        allowed = ", ".join(name for name, flag in flags.items() if flag) or "no shortcut"
        return f"{self.library} for {gpus} GPUs, allowing {allowed}"


def _capability(device: torch.device) -> Capability | None:
    if not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_capability(device if device.type == "cuda" else None)


def _ignored() -> frozenset[Quirk]:
    names = os.environ.get(IGNORE_VARIABLE, "").replace(",", " ").upper().split()
    if unknown := [name for name in names if name not in Quirk.__members__]:
        raise TrtCompileError(f"{IGNORE_VARIABLE} names {unknown[0]}, which is no quirk.")
    return frozenset(Quirk[name] for name in names)
