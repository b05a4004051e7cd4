"""The policy for CUDA graphs: capture what repeats, and forget what was used longest ago."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Graph = TypeVar("Graph")

#: A graph's inputs and outputs are copied. Past this size, that costs more than the graph saves.
MAX_STAGED_BYTES = 64 << 20


@dataclass
class Seen(Generic[Graph]):
    """What is remembered of one set of input shapes."""

    calls: int = 0
    graph: Graph | None = None
    #: Whether a capture was tried, or ruled out.
    is_settled: bool = False

    @property
    def wants_capture(self) -> bool:
        return self.calls >= 2 and not self.is_settled


class GraphCache(Generic[Graph]):
    """Shapes that were seen once are kept apart, so that they never evict a graph."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._once: OrderedDict[Hashable, Seen[Graph]] = OrderedDict()
        self._seen: OrderedDict[Hashable, Seen[Graph]] = OrderedDict()

    def visit(self, key: Hashable) -> Seen[Graph]:
        if seen := self._seen.get(key):
            self._seen.move_to_end(key)
        else:
            held = self._seen if key in self._once else self._once
            seen = held[key] = self._once.pop(key, Seen())
            if len(held) > self._capacity:
                held.popitem(last=False)
        seen.calls += 1
        return seen

    def graph(self, key: Hashable) -> Graph | None:
        """A visit that counts only if these shapes have a graph."""
        seen = self._seen.get(key)
        return self.visit(key).graph if seen and seen.graph else None

    def graphs(self) -> Iterator[Graph]:
        return (seen.graph for seen in self._seen.values() if seen.graph)
