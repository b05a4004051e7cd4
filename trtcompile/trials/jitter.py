"""Runs ops with errors of the size of rounding, to learn how far right results can lie apart."""

import operator
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.ops import low_bit_linear
from trtcompile.graph import facts, kinds
from trtcompile.target.target import Precision
from trtcompile.torch_internals import outside_tracing, pytree
from trtcompile.trials.compare import FLOAT32_PRECISION
from trtcompile.trials.indices import UNPOOLS
from trtcompile.trials.interpreter import call

#: These copy values, and so round nothing.
_EXACT = kinds.packets("cat stack clone embedding index index_select gather where masked_fill flip")
#: These may return equal elements in any order.
_UNORDERED = kinds.packets("sort argsort topk kthvalue")
#: The smallest change of an operand can change their results by much.
_STEPS = kinds.packets("floor ceil round trunc sign floor_divide remainder fmod frac threshold")
#: An additive mask hides a key with any value up to this.
_MASKED = -1e4


def precision_of(op: Any, result: torch.Tensor, allowed: Precision) -> float:
    """The relative error with which a right kernel may compute this result."""
    if not result.is_floating_point():
        return 1.0
    is_convolution = kinds.packet(op) in kinds.CONVOLUTIONS
    if is_convolution and result.dtype == torch.float16:
        return 2**-9  # TensorRT accumulates these in float16
    uses_cudnn = is_convolution or kinds.packet(op) in kinds.RECURRENT
    is_tf32 = (allowed.tf32_convolution and uses_cudnn) or (
        allowed.tf32_matmul and kinds.packet(op) in kinds.MATMULS
    )
    return max(torch.finfo(result.dtype).eps, 2**-10 if is_tf32 else FLOAT32_PRECISION)


def is_float(value: Any) -> bool:
    """Whether this is a dense tensor of floats with 16 bits or more."""
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_dense and value.is_floating_point() and value.itemsize > 1


def can_tip(node: fx.Node) -> bool:
    """Whether the op makes a discrete choice, which rounding or a tie can tip."""
    if kinds.packet(node.target) in _UNORDERED | UNPOOLS:
        return True
    if not any(
        is_float(x) for source in facts.variable_inputs(node) for x in facts.tensors(source)
    ):
        return False
    if node.target is low_bit_linear:
        return facts.arguments(node)["input_scale"] is not None
    is_discrete = not all(map(is_float, facts.tensors(node)))
    return is_discrete or kinds.packet(node.target) in _STEPS


class Jitter:
    """A `Step` that adds a random error to each result, and breaks ties at random."""

    def __init__(self, seed: int, amplitude: float, allowed: Precision, device: torch.device):
        self._generator = torch.Generator(device).manual_seed(seed)
        self._amplitude, self._allowed = amplitude, allowed

    def __call__(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op, named = node.target, facts.arguments(node)
        if kinds.packet(op) in _UNORDERED and args[0].ndim and not named.get("stable"):
            return self._shuffled(node, args, kwargs, named["dim"])
        if kinds.packet(op) in UNPOOLS:
            # At a repeated index `CheckedIndices` keeps the greatest value, so this keeps the
            # least. The element then differs between the runs, and is not compared.
            return -call(node, (-args[0], *args[1:]), kwargs)
        result = call(node, args, kwargs)
        if op is kinds.aten.scaled_dot_product_attention.default and named["attn_mask"] is not None:
            result = self._scrambled_where_blind(
                result, args[3] if args[3:] else kwargs["attn_mask"]
            )
        is_copy = getattr(op, "is_view", False) and _dtype_of(result) == _dtype_of(args[0])
        if is_copy or op is operator.getitem or kinds.packet(op) in _EXACT:
            return result
        if kinds.mutates(node):  # a write-back, whose result must stay the tensor that it wrote to
            return result
        if op is low_bit_linear and named["input_scale"] is not None:
            # An input that rounds the other way moves a whole row, whatever type that row has.
            return self.shaken(result.bfloat16(), op).to(result.dtype)
        if is_float(result):
            if result.dtype == torch.float16 and kinds.is_core(node) and result.isinf().any():
                # Some of eager's kernels overflow on their way to a result that float16 can hold.
                operands = pytree.tree_map_only(is_float, _widened, (args, kwargs))
                result = call(node, *operands).half()
            return self.shaken(result, op)
        return pytree.tree_map_only(is_float, lambda x: self.shaken(x, op), result)

    @outside_tracing()  # its dozen ops need no check of their indices, which is slow
    def shaken(self, x: torch.Tensor, op: Any = None) -> torch.Tensor:
        if not x.numel() or x.device != self._generator.device:
            return x
        size = x.abs().to(torch.promote_types(x.dtype, torch.float32))
        if kinds.packet(op) in kinds.MATMULS | kinds.CONVOLUTIONS or op is low_bit_linear:
            # The error of a sum follows its terms, and so the size of its neighbours.
            sample = size.flatten()[:: x.numel() // 4099 + 1]
            size = size.maximum(3 * sample.kthvalue(len(sample) // 4 + 1).values)
        error = self._amplitude * precision_of(op, x, self._allowed)
        noise = torch.empty_like(size).uniform_(-error, error, generator=self._generator)
        shaken = noise.mul_(size).add_(x).to(x.dtype)
        # Masks, positions and counts are whole numbers, which no kernel rounds.
        return shaken.where(shaken.isfinite() & (x != x.round()).any(), x)

    def _scrambled_where_blind(self, result: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """PyTorch's own attention kernels disagree about a query that may see no key."""
        visible = mask if mask.dtype == torch.bool else mask > _MASKED
        noise = torch.empty_like(result).uniform_(-64, 64, generator=self._generator)
        return result.where(visible.any(-1, keepdim=True), noise)

    def _shuffled(self, node: fx.Node, args: Any, kwargs: Any, dim: int) -> Any:
        x, device = args[0], self._generator.device
        order = torch.randperm(x.shape[dim], generator=self._generator, device=device).to(x.device)
        result = call(node, (x.index_select(dim, order), *args[1:]), kwargs)
        return order[result] if torch.is_tensor(result) else (result[0], order[result[1]])


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype == torch.float16 else x


def _dtype_of(value: Any) -> torch.dtype | None:
    leaves = pytree.tree_leaves(value)
    return getattr(leaves[0], "dtype", None) if leaves else None
