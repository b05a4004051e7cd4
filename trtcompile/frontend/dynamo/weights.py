"""Keeps what was built for each set of weights, for as long as those live and stay the same."""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from trtcompile.errors import TrtCompileError
from trtcompile.profiles.pinning import Profiled
from trtcompile.torch_internals import address_of, inner_tensors, own_buffers, version_of

Built = TypeVar("Built")

_CACHES: "weakref.WeakSet[WeightCache]" = weakref.WeakSet()


def refresh(module: nn.Module | None = None) -> None:
    """Makes `torch.compile`d code read the weights of `module`, or of every module, again.

    Call it after an edit that torch does not record, such as one through `.data`.
    """
    if not isinstance(module, nn.Module | None) or isinstance(module, Profiled):
        raise TrtCompileError(
            f"refresh() takes a module that runs under torch.compile, or nothing, but got a "
            f"{type(module).__name__}. For what trtcompile.compile() returned, compile again."
        )
    storages = {id(x.untyped_storage()) for x in _tensors(module)} if module is not None else ()
    for cache in list(_CACHES):
        for addresses, entry in list(cache.entries.items()):
            if module is None or any(id(ref()) in storages for ref in entry.storages):
                cache.retire(addresses)


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    held = itertools.chain(module.parameters(), module.buffers())
    return [y for x in held for y in inner_tensors(x) if y.layout is torch.strided]


def _held_by(module: nn.Module) -> set[int]:
    return set(map(address_of, _tensors(module)))


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function from a call's arguments to those at `indices`."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


@dataclass(frozen=True)
class Entry(Generic[Built]):
    """What was built for one set of weights, and how to recognize those."""

    built: Built
    addresses: tuple[int, ...]
    versions: tuple[int, ...]
    #: Each drops the entry when its storage dies, before the address can mean other weights.
    storages: list[weakref.ref]
    #: Batch norm updates its statistics without raising their versions, but it does count batches.
    counters: list[torch.Tensor]
    counts: list[int]
    #: The module that was called, if it holds these weights and the build is refittable.
    owner: weakref.ref | None


class WeightCache(Generic[Built]):
    """The builds of one graph. It knows weights by address and version, and keeps none alive."""

    def __init__(self, indices: Sequence[int], values: Sequence[Any]) -> None:
        #: Where the weights are among the graph's arguments.
        self.indices = list(indices)
        self.entries: dict[tuple[int, ...], Entry[Built]] = {}
        # Dynamo's guards tell inference tensors, which have no version, from the others.
        self._versioned = [index for index in indices if not values[index].is_inference()]
        self._pick, self._pick_versioned = picker(indices), picker(self._versioned)
        if any(inner_tensors(x)[0] is not x for x in self._pick(values)):
            # A subclass such as torchao's has no memory of its own.
            outer = self._pick
            self._pick = lambda values: [inner_tensors(x)[0] for x in outer(values)]
        self._by_first_weight: dict[int, Entry[Built]] = {}
        self._latest: tuple[tuple[int, ...], tuple[int, ...]] | None = None
        #: Refittable builds whose weights are gone, for as long as the module that had them lives.
        self._spares: weakref.WeakKeyDictionary[nn.Module, list[Built]] = (
            weakref.WeakKeyDictionary()
        )
        _CACHES.add(self)

    def guess(self, values: Sequence[Any]) -> Entry[Built] | None:
        """The likely entry, from a look at one weight."""
        if not self.indices:
            return self._by_first_weight.get(0)
        first = values[self.indices[0]]
        return self._by_first_weight.get(first.data_ptr() or inner_tensors(first)[0].data_ptr())

    def confirm(self, entry: Entry, values: Sequence[Any]) -> bool:
        return (
            self._addresses(values) == entry.addresses
            and self._versions(values) == entry.versions
            and list(map(version_of, entry.counters)) == entry.counts
        )

    def find(self, values: Sequence[Any]) -> Entry[Built] | None:
        entry = self.entries.get(self._addresses(values))
        if entry is None or not self.confirm(entry, values):
            return None
        self._by_first_weight[next(iter(entry.addresses), 0)] = entry  # models may share that one
        return entry

    def add(
        self, built: Built, values: Sequence[Any], modules: Sequence[nn.Module], is_refittable: bool
    ) -> None:
        addresses, versions = self._latest = self._addresses(values), self._versions(values)
        cache = weakref.ref(self)

        def expire(_: Any) -> None:
            if alive := cache():
                alive.retire(addresses)

        storages = [weakref.ref(x.untyped_storage(), expire) for x in self._pick(values)]
        frozen = set(map(id, self._pick(values)))
        norms = (
            held for held in map(own_buffers, modules) if id(held.get("running_mean")) in frozen
        )
        counters = [x for norm in norms if (x := norm.get("num_batches_tracked")) is not None]
        is_owned = is_refittable and modules and _held_by(modules[0]).issuperset(addresses)
        owner = weakref.ref(modules[0]) if is_owned else None
        counts = list(map(version_of, counters))
        entry = Entry(built, addresses, versions, storages, counters, counts, owner)
        self.entries[addresses] = self._by_first_weight[next(iter(addresses), 0)] = entry

    def drop(self, addresses: tuple[int, ...]) -> None:
        entry, first = self.entries.pop(addresses, None), next(iter(addresses), 0)
        if entry and self._by_first_weight.get(first) is entry:
            del self._by_first_weight[first]

    def retire(self, addresses: tuple[int, ...]) -> None:
        """Drops an entry, but keeps its build if new weights may be refitted into it."""
        entry = self.entries.get(addresses)
        if entry and entry.owner and (owner := entry.owner()) is not None:
            self._spares.setdefault(owner, []).append(entry.built)
        self.drop(addresses)

    def weights_in(self, values: Sequence[Any]) -> frozenset[int]:
        """Their addresses, in whatever order a graph takes them."""
        return frozenset(self._addresses(values))

    def take_stale(self, values: Sequence[Any], owner: nn.Module | None) -> Built | None:
        """Takes out the build for these weights before they changed, or for those they replace."""
        entry = self.entries.get(addresses := self._addresses(values))
        self.drop(addresses)
        if entry:
            return entry.built
        if owner is None:
            return None
        held = _held_by(owner)
        for addresses, entry in list(self.entries.items()):
            if entry.owner and id(entry.owner()) == id(owner) and not held.issuperset(addresses):
                self.retire(addresses)
        return spares.pop() if (spares := self._spares.get(owner)) else None

    def mutated_buffers(self, values: Sequence[Any]) -> set[int]:
        """If only buffers have changed since a build, the caller is updating them between calls.

        They become engine inputs, so that each update does not cost a build.
        """
        now = self._addresses(values), self._versions(values)
        earlier = [(entry.addresses, entry.versions) for entry in list(self.entries.values())]
        for then in earlier + ([self._latest] if self._latest else []):
            changed = {
                index
                for indices, old, new in zip(
                    (self.indices, self._versioned), then, now, strict=True
                )
                for index, a, b in zip(indices, old, new, strict=True)
                if a != b
            }
            if changed and not any(isinstance(values[i], nn.Parameter) for i in changed):
                return changed
        return set()

    def _addresses(self, values: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(address_of, self._pick(values)))

    def _versions(self, values: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(version_of, self._pick_versioned(values)))
