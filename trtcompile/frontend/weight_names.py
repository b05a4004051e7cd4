"""Finds the entries of a model's state dict among the constants of its traces, for a refit."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.weights import Weights, WeightSpec, digest
from trtcompile.graph import facts
from trtcompile.graph.provenance import fills_its_storage
from trtcompile.runtime.given_weights import host_copy, plain_tensors
from trtcompile.torch_internals import storage_id


def name_weights(graphs: Sequence[fx.Graph], state_dict: Mapping[str, Any]) -> Weights:
    """Tells each constant in which weight it lies. A weight that shares a storage is copied."""
    tensors = {k: x for k, x in plain_tensors(state_dict).items() if x.layout is torch.strided}
    # Tied weights go by the first of their names.
    names = {_place(x): name for name, x in reversed(tensors.items())}
    owners = {storage_id(x): name for name, x in reversed(tensors.items()) if fills_its_storage(x)}
    read: dict[str, torch.Tensor] = {}
    for node in (node for graph in graphs for node in graph.find_nodes(op="get_attr")):
        if (x := facts.constant(node)) is None or x.layout is not torch.strided:
            continue
        name, owner = names.get(_place(x)), owners.get(storage_id(x))
        if not name and (namesake := tensors.get(str(node.target))) is not None:
            name = names[_place(namesake)] if namesake.shape == x.shape else None
        if name and name != owner:
            facts.constant[node] = read[name] = read[name] if name in read else x.clone()
        elif owner:  # the weight itself, or a plain attribute such as `weight.T`
            read[name := owner] = tensors[owner]
        if name:
            facts.weight[node] = name, read[name]
    specs = {
        name: WeightSpec(tuple(x.shape), x.dtype, first if first in read else None)
        for name, x in tensors.items()
        for first in [names[_place(x)]]
    }
    values = {name: host_copy(x, x.dtype) for name, x in read.items()}
    return Weights(specs, values, {name: digest(x) for name, x in values.items()})


def _place(x: torch.Tensor) -> Hashable:
    return storage_id(x), x.storage_offset(), x.shape, x.stride(), x.dtype
