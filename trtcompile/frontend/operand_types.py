"""Refuses a trace whose ops get types that their kernels reject, as after a forgotten `dtype=`.

Fake tensors skip most of these checks: they trace a float16 `linear` on a float32 input.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from trtcompile.errors import TrtCompileError
from trtcompile.graph import facts, kinds, origins
from trtcompile.profiles.symbols import SYMBOLIC
from trtcompile.profiles.table import InputSpec, ProfileTable
from trtcompile.torch_internals import autocast_disabled
from trtcompile.trials.indices import CheckedIndices

_ABOUT_TYPES = re.compile(
    r"dtype|[Ss]calar ?[Tt]ype|(Input|same) type|boolean|must be long|Half|Float|Double|Long|Bool"
)
#: An engine may do in a half type what this machine's PyTorch has no kernel for.
_NO_KERNEL = re.compile(r"not implemented for '(Half|BFloat16|Float8\w*)'")
#: Parameters that take integers or booleans.
_SELECTORS = {"index", "indices", "mask", "condition"}
#: These check their operands' sizes, so wrong ones are safe. Others, such as `gru`, would crash.
_SHRINKABLE = kinds.packets(
    "linear bilinear matmul mm bmm addmm addbmm baddbmm scaled_dot_product_attention "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d embedding cat"
)


def check_operand_types(graph: fx.Graph, table: ProfileTable) -> None:
    """Runs one op for each doubtful combination of types, on single elements where it can."""
    tried = set()
    for node in facts.calls(graph):
        operands = [x for source in node.all_input_nodes for x in facts.tensors(source)]
        key = (node.target, *((x.dtype, x.device, x.ndim == 0) for x in operands))
        if key in tried or not _is_doubtful(node, {x.dtype for x in operands}):
            continue
        tried.add(key)
        # A grouped convolution, for one, fails on single elements whatever their types.
        if _is_shrinkable(node) and not _failure(node, lambda size: min(size, 1)):
            continue
        problem = _failure(node, lambda size: size)
        if problem and is_about_types(problem) and not _NO_KERNEL.search(problem):
            raise TrtCompileError(_message(node, table, operands, problem))


def is_about_types(message: str) -> bool:
    """Torch has no exception class for a wrong dtype, so this goes by the words of its message."""
    return bool(_ABOUT_TYPES.search(message.partition("\n")[0]))


def advice(inputs: Iterable[InputSpec]) -> str:
    """What to do about a wrong type that may come from these inputs."""
    declared = [f"input {spec.name!r} is {spec.dtype}" for spec in inputs if spec.dtype]
    if not declared:
        return "Cast the model's tensors."
    return (
        f"As declared, {', '.join(declared)}. Give each Input the dtype= that the model takes, or "
        "cast the model."
    )


def _is_doubtful(node: fx.Node, types: set[torch.dtype]) -> bool:
    """Whether the op mixes types, or has only floats although it takes an index or a mask."""
    if not kinds.is_core(node) or kinds.is_random(node):
        return False
    floats = {dtype for dtype in types if dtype.is_floating_point}
    if len(types if _is_shrinkable(node) else floats) > 1:
        return True
    return types == floats and not _SELECTORS.isdisjoint(facts.arguments(node))


def _is_shrinkable(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return kinds.packet(node.target) in _SHRINKABLE or torch.Tag.pointwise in tags


def _failure(node: fx.Node, resize: Callable[[int], int]) -> str | None:
    """What the op raises, if anything, on zeros of the traced sizes after `resize`."""

    def number(n: Any) -> Any:
        return n.node.hint if isinstance(n, SYMBOLIC) else n

    def real(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return number(x)
        # A size that depends on data has no example value.
        shape = [resize(1 if number(n) is None else int(number(n))) for n in x.shape]
        return torch.zeros(shape, dtype=x.dtype, device=x.device)

    if any(x.layout is not torch.strided for n in node.all_input_nodes for x in facts.tensors(n)):
        return None
    try:
        args, kwargs = fx.node.map_aggregate(facts.traced((node.args, node.kwargs)), real)
        with autocast_disabled(), CheckedIndices():
            node.target(*args, **kwargs)  # type: ignore[operator]
    except Exception as error:
        return str(error).partition("\n")[0]
    return None


def _message(node: fx.Node, table: ProfileTable, operands: list[torch.Tensor], problem: str) -> str:
    sources = {node}
    for earlier in reversed(node.graph.nodes):
        if earlier in sources:
            sources.update(earlier.all_input_nodes)
    inputs = zip(table.inputs, node.graph.find_nodes(op="placeholder"), strict=True)
    given = " and ".join(dict.fromkeys(str(x.dtype) for x in operands))
    return (
        f"The model does not run on these types: {origins.describe(node)} gets {given}, and "
        f'PyTorch says "{problem}". {advice(spec for spec, x in inputs if x in sources)}'
    )
