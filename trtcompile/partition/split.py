"""Orders a graph's calls into alternating PyTorch and TensorRT stages, with the fewest engines."""

import collections
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from torch import fx

from trtcompile.artifact.ops import IN_PLACE, check_index
from trtcompile.converters.interpreter.translate import Expansions
from trtcompile.graph import aliasing, facts, kinds
from trtcompile.graph.kinds import aten, is_write_back
from trtcompile.lowering.index_checks import takes_index
from trtcompile.partition.support import Support
from trtcompile.torch_internals import is_contiguous_or_false

#: Unless the user says otherwise, an engine beside PyTorch ops must hold this many ops.
_DEFAULT_MIN_BLOCK_SIZE = 3

_READS_STRIDES = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)


@dataclass
class Stage:
    """Calls that run one after another, all in one engine or all in PyTorch."""

    calls: list[fx.Node]
    in_engine: bool
    expansions: Expansions = field(default_factory=dict)

    @property
    def ops(self) -> list[fx.Node]:
        return [node for node in self.calls if node.target is not operator.getitem]

    @property
    def inputs(self) -> list[fx.Node]:
        """The model's inputs in the order of the call, and then the rest in that of the graph."""
        sources = {source for node in self.calls for source in facts.variable_inputs(node)}
        return sorted(sources - set(self.calls), key=lambda x: (x.op != "placeholder", x))

    @property
    def outputs(self) -> list[fx.Node]:
        inside = set(self.calls)
        return [node for node in self.calls if not inside.issuperset(node.users)]

    @property
    def in_place(self) -> set[fx.Node]:
        """The outputs that an engine writes into their first operand."""
        return {n for n in self.calls if n.target in IN_PLACE and n not in self.expansions}

    def part(self, ops: Collection[fx.Node]) -> "Stage":
        """These ops alone, with the nodes that pick their results."""
        chosen = set(ops)
        calls = [
            node
            for node in self.calls
            if (node.args[0] if node.target is operator.getitem else node) in chosen
        ]
        return Stage(calls, self.in_engine, self.expansions)

    def upstream(self, results: Collection[fx.Node]) -> list[fx.Node]:
        """The calls that these nodes need, themselves included."""
        needed = set(results)
        for node in reversed(self.calls):
            if node in needed:
                needed.update(node.all_input_nodes)
        return [node for node in self.calls if node in needed]


def split(
    graph: fx.Graph, support: Support, min_block_size: int | None, excluded: Mapping[str, str]
) -> tuple[list[Stage], dict[fx.Node, str]]:
    """The stages in execution order, and why each op that fell back did.

    `excluded` holds the names of nodes that are to stay in PyTorch, with the reasons.

    Write-backs, index checks, casts of types that no engine takes, and views that the caller must
    see as views always run in PyTorch. They do not count as fallbacks, and have no reason.
    """
    always_in_torch = {n for n in facts.calls(graph) if is_write_back(n) or n.target is check_index}
    always_in_torch.update(aliasing.returned_views(graph), filter(facts.at_boundary, graph.nodes))
    reasons = dict.fromkeys(_stride_setters(graph), "as_strided reads its strides")
    for node in Stage(facts.calls(graph), in_engine=True).ops:
        if node in always_in_torch or node in reasons:
            continue
        if reason := excluded.get(node.name) or support.examine(node):
            reasons[node] = reason
    falls_back = any(node.name not in excluded for node in reasons)
    least = min_block_size or (_DEFAULT_MIN_BLOCK_SIZE if falls_back else 1)
    while True:
        stages = _schedule(graph, always_in_torch | reasons.keys(), support.expansions)
        small = [stage for stage in stages if stage.in_engine and len(stage.ops) < least]
        if not small:
            return stages, reasons
        reason = f"its engine would hold fewer ops than min_block_size, {least}"
        reasons |= {node: reason for stage in small for node in stage.ops}


def _schedule(graph: fx.Graph, in_torch: set[fx.Node], expansions: Expansions) -> list[Stage]:
    """Puts each call in the earliest stage of its kind. The kinds alternate, PyTorch's first."""
    level: dict[fx.Node, int] = {}
    last_effect = last_check = latest = 0
    for node in facts.calls(graph):
        earliest = max((level.get(source, 0) for source in node.all_input_nodes), default=0)
        if node.target is operator.getitem and node.args[0] in level:
            level[node] = earliest
            continue
        if is_write_back(node):  # after every read of the old value
            earliest = latest
        if node.target in IN_PLACE or (node in in_torch and takes_index(node)):
            earliest = max(earliest, last_check)
        ordered = node in in_torch and kinds.has_effects(node)
        earliest = max(earliest, last_effect) if ordered else earliest
        is_right_kind = _is_engine_level(earliest) == (node not in in_torch)
        level[node] = earliest if is_right_kind else earliest + 1
        latest = max(latest, level[node])
        last_effect = level[node] if ordered else last_effect
        last_check = level[node] if node.target is check_index else last_check
    calls = collections.defaultdict(list)
    for node, index in level.items():
        calls[index].append(node)
    return [Stage(calls[index], _is_engine_level(index), expansions) for index in sorted(calls)]


def _is_engine_level(level: int) -> bool:
    return level % 2 == 1


def _stride_setters(graph: fx.Graph) -> Iterator[fx.Node]:
    """The calls that give an operand of `as_strided` a layout that no engine output has."""
    pending = [
        node.all_input_nodes[0]
        for node in facts.calls(graph)
        if kinds.packet(node.target) in _READS_STRIDES
    ]
    while pending:
        node = pending.pop()
        plain = not aliasing.viewed(node) and all(map(is_contiguous_or_false, facts.tensors(node)))
        if node.op == "call_function" and not plain:
            yield node
            pending += node.all_input_nodes
