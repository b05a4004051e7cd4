"""Finds the entries of a model's state dict among the constants of its traces, for a refit."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trtcompile.artifact.overlap import overlap
from trtcompile.artifact.weights import Weights, WeightSpec, digest
from trtcompile.errors import TrtCompileError
from trtcompile.graph import facts
from trtcompile.graph.provenance import is_dense
from trtcompile.runtime.adapters import adapter_settings
from trtcompile.runtime.given_weights import host_copy, plain_tensors
from trtcompile.torch_internals import storage_id


def name_weights(graphs: Sequence[fx.Graph], model: nn.Module | ExportedProgram) -> Weights:
    """Tells each constant in which weight it lies."""
    state_dict = model.state_dict() if isinstance(model, nn.Module) else model.state_dict
    entries = _Entries(_dense(state_dict))
    parameters = {_place(x) for x in _dense(dict(model.named_parameters())).values()}
    nodes = [node for graph in graphs for node in graph.find_nodes(op="get_attr")]
    read: dict[str, torch.Tensor] = {}
    for node in nodes:  # a parameter that calls write to, as Embedding does under `max_norm`
        x, name = facts.buffer(node), str(node.target)
        if x is not None and _place(x) in parameters and name in entries.tensors:
            entries.names[_place(entries.tensors[name])], read[name] = name, x
    strays = []
    for node in nodes:
        if (x := facts.constant(node)) is None or x.layout is not torch.strided:
            continue
        if found := entries.find(x, str(node.target)):
            name, view = found
            read[name] = entries.alone(name)
            facts.constant[node], facts.weight[node] = view, (name, read[name])
        elif sharer := entries.overlapping(x):
            raise _lost(str(node.target), sharer)
        elif _place(x) in parameters:
            strays.append(str(node.target))
    specs = {
        name: WeightSpec(tuple(x.shape), x.dtype, first if first in read else None)
        for name, x in entries.tensors.items()
        for first in [entries.names[_place(x)]]
    }
    held = parameters | {_place(x) for x in _dense(dict(model.named_buffers())).values()}
    unread = (name for name, spec in specs.items() if not spec.source)
    if strays and (made := [x for x in unread if _place(entries.tensors[x]) not in held]):
        raise _lost(strays[0], made[0])
    values = {name: host_copy(x, x.dtype) for name, x in read.items()}
    adapters = adapter_settings(model) if isinstance(model, nn.Module) else ""
    return Weights(specs, values, {name: digest(x) for name, x in values.items()}, adapters)


def _lost(constant: str, entry: str) -> TrtCompileError:
    return TrtCompileError(
        f"A refit could not change {constant!r}. The model reads it, but its state_dict() holds it "
        f"only in parts or as a changed copy, such as {entry!r}. Remove the hook or the view that "
        "does this, or compile without refittable=True."
    )


class _Entries:
    """A state dict, by where its tensors are in memory."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors = tensors
        #: By place. Tied weights go by the first of their names.
        self.names = {_place(x): name for name, x in reversed([*tensors.items()])}
        self._by_storage: dict[int, list[str]] = defaultdict(list)
        for name in self.names.values():
            self._by_storage[storage_id(tensors[name])].append(name)
        self._alone: dict[str, torch.Tensor] = {}

    def alone(self, name: str) -> torch.Tensor:
        """The weight as all of a storage, which is how the tape knows it. That may take a copy."""
        if name not in self._alone:
            self._alone[name] = x if self._is_alone(x := self.tensors[name]) else x.clone()
        return self._alone[name]

    def find(self, x: torch.Tensor, target: str) -> tuple[str, torch.Tensor] | None:
        """The name of the weight that holds the constant, and the same view of `alone(name)`."""
        name, namesake = self.names.get(_place(x)), self.tensors.get(target)
        if not name and namesake is not None and _is_copy(x, namesake):
            name = self.names[_place(namesake)]
        if name:
            return name, self.alone(name)
        # A plain attribute may be a view, such as `weight.T`.
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        for name in self._by_storage.get(storage_id(x), ()):
            if self._is_alone(weight := self.tensors[name]):
                return name, x
            start = x.storage_offset() - weight.storage_offset()
            is_plain = x.dtype == weight.dtype and not x.is_conj() and is_dense(weight)
            if is_plain and 0 <= start <= weight.numel() - span:
                return name, self.alone(name).as_strided(x.shape, x.stride(), start)
        return None

    def overlapping(self, x: torch.Tensor) -> str | None:
        sharers = self._by_storage.get(storage_id(x), ())
        return next((name for name in sharers if overlap(x, self.tensors[name])), None)

    def _is_alone(self, x: torch.Tensor) -> bool:
        is_whole = is_dense(x) and x.nbytes == x.untyped_storage().nbytes()
        return is_whole and len(self._by_storage[storage_id(x)]) == 1


def _dense(named: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: x for name, x in plain_tensors(named).items() if x.layout is torch.strided}


def _is_copy(x: torch.Tensor, other: torch.Tensor) -> bool:
    is_alike = (x.shape, x.dtype, x.device) == (other.shape, other.dtype, other.device)
    return is_alike and digest(x) == digest(other)


def _place(x: torch.Tensor) -> Hashable:
    return storage_id(x), x.storage_offset(), x.shape, x.stride(), x.dtype
