"""Finds the axes that are meant to equal another, though no op ties them.

A Hugging Face model only indexes its attention mask, so it would take one that is longer than the
ids. With buckets of its own, the mask would multiply the shapes and uncover the ids' padding. And
each branch on which of the two is longer would cost a copy of the weights.
"""

from collections.abc import Collection, Sequence

import sympy
from torch import fx

from trtcompile.graph import facts, kinds
from trtcompile.profiles.points import Ladders
from trtcompile.profiles.symbols import SYMBOLIC, Symbols
from trtcompile.profiles.table import Condition

_SELECTING = kinds.packets("index _unsafe_index index_select gather narrow slice")


def followers(
    graph: fx.Graph, symbols: Symbols, axes: Collection[sympy.Basic], ladders: Sequence[Ladders]
) -> dict[sympy.Symbol, sympy.Symbol]:
    """Maps each of `axes` that is only selected from to the nearest that is declared alike."""
    ordered = [symbol for symbol in symbols.ranges if symbol in axes]
    if len(ordered) < 2:
        return {}
    used = _used_whole(graph, symbols)

    def declaration(symbol: sympy.Symbol) -> object:
        return symbols.ranges[symbol], [ladder.get(symbol) for ladder in ladders]

    found = {}
    for index, symbol in enumerate(ordered):
        nearest_first = (*reversed(ordered[:index]), *ordered[index:])
        alike = (x for x in nearest_first if x in used and declaration(x) == declaration(symbol))
        if symbol not in used and (leader := next(alike, None)) is not None:
            found[symbol] = leader
    return found


def conditions(followed: dict[sympy.Symbol, sympy.Symbol], symbols: Symbols) -> list[Condition]:
    return [
        Condition(symbols.formula(sympy.Eq(axis, leader)), f"{axis} == {leader} to pad them alike")
        for axis, leader in followed.items()
    ]


def _used_whole(graph: fx.Graph, symbols: Symbols) -> set[sympy.Symbol]:
    """The axes that reach an output, or an op that consumes them other than by selecting."""

    def axes(node: fx.Node) -> set[sympy.Symbol]:
        sizes = (n for x in facts.tensors(node) for n in x.shape if isinstance(n, SYMBOLIC))
        return {
            symbol for n in sizes if symbols.knows(n) for symbol in symbols.expr(n).free_symbols
        }

    held, used = {node: axes(node) for node in graph.nodes}, set()
    for node in graph.nodes:
        if node.op == "output" or facts.tensors(node):
            selects = kinds.packet(node.target) in _SELECTING
            kept = set() if node.op == "output" else held[node]
            for source in node.all_input_nodes[selects:]:
                used |= held[source] - kept
    return used
