"""Orders a graph's calls into alternating PyTorch and TensorRT stages, with the fewest engines."""

import collections
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx
from torch._prims_common import is_contiguous_or_false

from trtcompile.lowering import nodes
from trtcompile.lowering.functional import is_write_back
from trtcompile.lowering.nodes import aten
from trtcompile.partition.support import Support
from trtcompile.runtime.ops import update_cache

#: Unless the user says otherwise, an engine beside PyTorch ops must hold this many ops.
_DEFAULT_MIN_BLOCK_SIZE = 3

_READS_STRIDES = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)


@dataclass
class Stage:
    calls: list[fx.Node]
    in_engine: bool

    @property
    def ops(self) -> list[fx.Node]:
        return [node for node in self.calls if node.target is not operator.getitem]

    @property
    def inputs(self) -> list[fx.Node]:
        inside = set(self.calls)
        sources = (source for node in self.calls for source in nodes.variable_inputs(node))
        return list(dict.fromkeys(source for source in sources if source not in inside))

    @property
    def outputs(self) -> list[fx.Node]:
        inside = set(self.calls)
        return [node for node in self.calls if not inside.issuperset(node.users)]

    @property
    def in_place(self) -> set[fx.Node]:
        """The outputs that an engine writes into their first operand."""
        return {n for n in self.calls if n.target is update_cache and "expansion" not in n.meta}


def split(
    graph: fx.Graph, support: Support, min_block_size: int | None
) -> tuple[list[Stage], dict[fx.Node, str]]:
    """The stages in execution order, and why each op that fell back did.

    Write-backs and views that the caller must see as views are PyTorch's by nature, so they have
    no reason and do not count as having fallen back.
    """
    by_nature = {node for node in nodes.calls(graph) if is_write_back(node)}
    by_nature.update(_returned_views(graph))
    reasons = dict.fromkeys(_stride_setters(graph), "as_strided reads its strides")
    for node in Stage(nodes.calls(graph), in_engine=True).ops:
        if node not in by_nature and node not in reasons and (reason := support.refusal(node)):
            reasons[node] = reason
    least = min_block_size or (_DEFAULT_MIN_BLOCK_SIZE if reasons else 1)
    while True:
        stages = _schedule(graph, by_nature | reasons.keys())
        small = [stage for stage in stages if stage.in_engine and len(stage.ops) < least]
        if not small:
            return stages, reasons
        reason = f"its engine would hold fewer ops than min_block_size, {least}"
        reasons |= {node: reason for stage in small for node in stage.ops}


def _schedule(graph: fx.Graph, in_torch: set[fx.Node]) -> list[Stage]:
    """Puts each call in the earliest stage of its kind; even stages are PyTorch's."""
    level: dict[fx.Node, int] = {}
    last_effect = 0
    for node in nodes.calls(graph):
        earliest = max((level.get(source, 0) for source in node.all_input_nodes), default=0)
        if node.target is operator.getitem and node.args[0] in level:
            level[node] = earliest
            continue
        if is_write_back(node):  # after every read of the old value
            earliest = max(level.values(), default=0)
        ordered = node in in_torch and nodes.has_effects(node)
        earliest = max(earliest, last_effect) if ordered else earliest
        level[node] = earliest + (earliest % 2 == (node in in_torch))
        last_effect = level[node] if ordered else last_effect
    calls = collections.defaultdict(list)
    for node, index in level.items():
        calls[index].append(node)
    return [Stage(calls[index], in_engine=index % 2 == 1) for index in sorted(calls)]


def _returned_views(graph: fx.Graph) -> Iterator[fx.Node]:
    """The views by which an output shares memory with an input, a buffer or another output."""
    chains = [list(nodes.view_chain(node)) for node in graph.output_node().all_input_nodes]
    sharers = collections.Counter(chain[-1] for chain in chains)
    for *views, owner in chains:
        if owner.op != "call_function" or is_write_back(owner) or sharers[owner] > 1:
            yield from views


def _stride_setters(graph: fx.Graph) -> Iterator[fx.Node]:
    """The calls that give an operand of `as_strided` a layout that no engine output has."""
    pending = [
        node.all_input_nodes[0]
        for node in nodes.calls(graph)
        if getattr(node.target, "overloadpacket", None) in _READS_STRIDES
    ]
    while pending:
        node = pending.pop()
        plain = not nodes.viewed(node) and all(map(is_contiguous_or_false, nodes.tensors(node)))
        if node.op == "call_function" and not plain:
            yield node
            pending += node.all_input_nodes
