"""Runs a TensorRT network on the CPU, layer by layer, checking each result against TensorRT's."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trtcompile.errors import TensorRTError
from trtcompile.reference import arithmetic, indexing, movement, spatial, transformer  # noqa: F401
from trtcompile.reference.loops import fold_loops
from trtcompile.reference.rounding import HAS_TF32, widen_attention_scores
from trtcompile.reference.steps import Declared, Step, Weights, note_last_uses, read_steps
from trtcompile.target.library import (
    checked,
)

_HALVES = (torch.float16, torch.bfloat16)


class Evaluator:
    """Computes what an engine built from `network` would, by TensorRT's rules and known quirks.

    `weights` holds, by layer name, a constant's value or a convolution's kernel and bias. The
    network is not needed after construction, and calls share no state.
    """

    def __init__(self, network: Any, weights: Weights, has_tf32: bool = True) -> None:
        self._has_tf32 = has_tf32
        with checked("describe the network"):
            inputs = [network.get_input(i) for i in range(network.num_inputs)]
            self._inputs = [Declared.of(tensor) for tensor in inputs]
            self._named_axes = [
                (label, tensor.name, axis)
                for tensor in inputs
                for axis in range(len(tensor.shape))
                if (label := tensor.get_dimension_name(axis))
            ]
            self._outputs = [network.get_output(i).name for i in range(network.num_outputs)]
            self._steps = read_steps(network, weights)
        widen_attention_scores(self._steps, self._outputs)
        self._steps = fold_loops(self._steps, _run)
        note_last_uses(self._steps, self._outputs)
        self._caches = {
            step.outputs[0].name: step.arguments[0]
            for step in self._steps
            if step.layer_type == "KV_CACHE_UPDATE"
        }

    @torch.no_grad()
    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns fresh outputs in network order, except that an updated KV cache is its input."""
        self._check(inputs)
        values = dict(inputs)
        with torch.autocast("cpu", enabled=False), contextlib.ExitStack() as stack:
            stack.callback(HAS_TF32.reset, HAS_TF32.set(self._has_tf32))
            for step in self._steps:
                _run(step, values)
        outputs = {
            name: values[name].clone(memory_format=torch.contiguous_format)
            for name in self._outputs
            if name not in self._caches
        }
        # Caches are written last, so that a call that fails leaves them as they were.
        for name, cache in self._caches.items():
            outputs[name] = inputs[cache].copy_(values[name])
        return [outputs[name] for name in self._outputs]

    def _check(self, inputs: Mapping[str, Tensor]) -> None:
        for declared in self._inputs:
            value = inputs.get(declared.name)
            if value is None or not declared.admits(value):
                raise TensorRTError(
                    f"Input '{declared.name}' must be {_describe(declared)}, "
                    f"but is {'missing' if value is None else _describe(value)}."
                )
        first: dict[str, tuple[int, str, int]] = {}
        for label, name, axis in self._named_axes:
            size = inputs[name].shape[axis]
            expected, other, other_axis = first.setdefault(label, (size, name, axis))
            if size != expected:
                raise TensorRTError(
                    f"Axis {axis} of input '{name}' is {size}, but must equal "
                    f"axis {other_axis} of input '{other}', which is {expected}."
                )


def _describe(tensor: Tensor | Declared) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _run(step: Step, values: dict[str, Tensor]) -> None:
    given = [values[item] if isinstance(item, str) else item for item in step.arguments]
    operands = given
    if step.rule.fp32:
        operands = [x.float() if isinstance(x, Tensor) and x.dtype in _HALVES else x for x in given]
    try:
        results = step.rule.function(*operands, **step.attributes)
    except (ValueError, IndexError, RuntimeError) as error:
        described = ", ".join(_describe(x) for x in given if isinstance(x, Tensor))
        raise TensorRTError(f"{step.label} failed on ({described}): {error}") from error
    if isinstance(results, Tensor):
        results = (results,)
    for declared, result in zip(step.outputs, results or (), strict=True):
        if step.rule.fp32 and result.dtype == torch.float32 and declared.dtype in _HALVES:
            result = result.to(declared.dtype)
        if not declared.admits(result):
            raise TensorRTError(
                f"{step.label} gave {_describe(result)}, "
                f"but TensorRT inferred {_describe(declared)}."
            )
        values[declared.name] = result
    for name in step.last_uses:
        del values[name]
