"""Keeps TensorRT from fusing a constant into a batched matmul whose results have one row.

TensorRT-RTX 1.6 fuses pointwise ops into the matmul before them. If the number of rows varies and
a call has one, `(q @ k) * scale` is right only for the first matrix of the batch. The kernel seems
to step through `scale` as if each matrix had its own, and so to read past it.
"""

from collections.abc import Sequence
from typing import Any

from trtcompile.network.size import always_at_most, ranges
from trtcompile.network.tensor import Tensor
from trtcompile.network.workarounds.races import JOINING, POINTWISE, unfused

#: Other activations may hold constants, such as a leaky ReLU's slope, which are misread alike.
_WITHOUT_CONSTANTS = {"RELU", "SIGMOID", "TANH"}


class ThinBatchGuard:
    """Is shown each matmul of a network, and each layer before and after it is added."""

    def __init__(self) -> None:
        #: The names of the tensors that such a matmul's kernel may write.
        self._written: set[str] = set()

    def note_product(self, a: Tensor, b: Tensor, result: Tensor) -> None:
        is_batched = not any(all(always_at_most(n, 1) for n in x.shape[:-2]) for x in (a, b))
        can_be_thin = any(rows.min <= 1 <= rows.max for rows in ranges(result.shape[-2]))
        if is_batched and can_be_thin and a.shape[-1] != 1:
            self._written.add(result.trt.name)

    def separate(self, kind: str, args: Sequence[Any]) -> Sequence[Any]:
        """The layer's arguments, with a copy in place of such a result beside a shared operand."""
        shapes = [x.shape for x in args if isinstance(x, Tensor)]
        broadcasts = kind in JOINING and any(shape != shapes[0] for shape in shapes)
        if broadcasts or (kind == "activation" and args[1].name not in _WITHOUT_CONSTANTS):
            return [unfused(x) if self._is_written(x) else x for x in args]
        return args

    def record(self, kind: str, args: Sequence[Any], output: str) -> None:
        if kind in POINTWISE and any(map(self._is_written, args)):
            self._written.add(output)

    def _is_written(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.value is None and x.trt.name in self._written
