"""Stops an op before a made-up operand could fault the GPU, or make its result arbitrary."""

from typing import Any

import torch

from trtcompile.graph import kinds
from trtcompile.graph.kinds import aten
from trtcompile.torch_internals import TorchDispatchMode, pytree

_ALONG_DIM = {aten.gather, aten.index_select, aten.scatter, aten.scatter_add, aten.scatter_reduce}
_ALONG_DIM |= {aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce}
_DIVIDING = {aten.div, aten.floor_divide, aten.remainder, aten.fmod}
#: These check their operands' values with assertions on the device, so they are tried on the CPU.
_ASSERTING = {
    *(aten.masked_scatter, aten.take, aten.put, aten.repeat_interleave, aten._assert_async),
    *(aten.multinomial, aten.bernoulli, aten.poisson, aten.max_unpool2d, aten.max_unpool3d),
    *(aten.nll_loss_forward, aten.nll_loss2d_forward, aten.binary_cross_entropy),
    *(aten.multi_margin_loss, aten.multilabel_margin_loss_forward),
    *(aten._embedding_bag, aten._embedding_bag_forward_only),
}
#: These scatter. On a GPU, writes to a repeated index race, and any of them may win.
UNPOOLS = {aten.max_unpool2d, aten.max_unpool3d}


class BadIndex(Exception):
    """A made-up input is not one that the model can take."""


class CheckedIndices(TorchDispatchMode):
    """Raises `BadIndex` ahead of a value that would poison the GPU, or make two writes race."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else Dynamo skips for good what the model compiles, and `torch.cond` then fails."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet = kinds.packet(op)
        packet = getattr(aten, packet.__name__.removesuffix("_"), None) if packet else None
        checks = []
        if packet is aten.embedding:
            checks = [(args[1], 0, args[0].shape[0])]
        elif packet in _ALONG_DIM:
            size = args[0].shape[args[1]] if args[0].ndim else 1
            checks = [(args[2], -size if packet is aten.index_fill else 0, size)]
        elif packet in (aten.index, aten.index_put):
            given = [(x, n) for x, n in zip(args[1], args[0].shape, strict=False) if x is not None]
            if not any(x.dtype in (torch.bool, torch.uint8) for x, _ in given):
                checks = [(x, -n, n) for x, n in given]
        elif packet is aten.lu_unpack and args[3:] != (False,):
            *batch, rows, columns = args[0].shape
            if args[1].shape != (*batch, min(rows, columns)):
                raise BadIndex("lu_unpack does not check that its pivots fit its matrices")
            checks = [(args[1], 1, rows + 1)]
        elif packet is aten.segment_reduce:
            _check_segments(args[0], **(kwargs or {}))
        elif packet in _ASSERTING:
            _try_on_cpu(op, args, kwargs or {})
        elif packet in kinds.ATTENTIONS and args[1].shape[:-1] != args[2].shape[:-1]:
            raise BadIndex("attention has other keys than values")  # fused kernels do not check
        elif packet in _DIVIDING and _has_integer_zero(args[1]):
            raise BadIndex("an integer is divided by zero")
        if op in (aten.scatter.src, aten.scatter_.src) and args[2].ndim and args[2].numel():
            ordered = args[2].sort(args[1]).values
            if bool((ordered.diff(dim=args[1]) == 0).any()):
                raise BadIndex("scatter writes twice to one place")
        accumulates = packet is aten.index_put and any(args[3:])
        overwrites = packet in (aten.index_copy, aten.index_put) and not accumulates
        for index, low, high in checks:
            repeats = overwrites and len(checks) == 1 and index.unique().numel() < index.numel()
            if repeats or bool(((index < low) | (index >= high)).any()):
                raise BadIndex(f"an index of {op} is out of range or repeats")
        result = op(*args, **(kwargs or {}))
        return _with_greatest_values(result, *args[:3]) if packet in UNPOOLS else result


def _with_greatest_values(unpooled: Any, x: Any, indices: Any, size: list[int]) -> torch.Tensor:
    """Settles the race between repeated indices, so that two runs agree."""
    planes, x, indices = (y.flatten(-len(size)) for y in (unpooled, x, indices))
    settled = planes.scatter_reduce(-1, indices, x, "amax", include_self=False)
    return unpooled.copy_(settled.view(unpooled.shape))


def _has_integer_zero(x: Any) -> bool:
    is_integer = torch.is_tensor(x) and not (x.is_floating_point() or x.is_complex())
    return is_integer and not bool(x.all())


def _check_segments(
    data: torch.Tensor, lengths: Any = None, offsets: Any = None, axis: int = 0, **_: Any
) -> None:
    """segment_reduce checks no offsets, and lengths only if it is asked to."""
    ends = lengths.cumsum(-1) if offsets is None else offsets
    fits = ends.shape[:-1] == data.shape[:axis] and ((ends >= 0) & (ends <= data.shape[axis])).all()
    if not fits or (ends.diff() < 0).any():
        raise BadIndex("the segments do not fit the data")


def _try_on_cpu(op: Any, args: Any, kwargs: Any) -> None:
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.to("cpu", copy=True), (args, kwargs)
    )
    try:
        op(*args, **kwargs)
    except NotImplementedError:
        pass  # for this type
    except (RuntimeError, IndexError) as error:
        raise BadIndex(str(error)) from error
