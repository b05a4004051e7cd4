"""What a refit needs, as JSON and parts."""

from typing import Any

import torch

from trtcompile.artifact.artifact import Variant
from trtcompile.artifact.format import values
from trtcompile.artifact.format.container import index, typed
from trtcompile.artifact.format.programs import Reader, Writer
from trtcompile.artifact.weights import Derivations, Destination, Weights, WeightSpec


def encode_weights(weights: Weights, writer: Writer) -> dict[str, Any]:
    specs = weights.specs.items()
    return {
        "entries": [
            [name, list(x.shape), values.enum_name(x.dtype), x.source] for name, x in specs
        ],
        "digests": dict(weights.digests),
        "values": {name: writer.tensor(x) for name, x in weights.values.items()},
        "absent": weights.are_absent,
        "adapters": weights.adapters,
    }


def decode_weights(data: Any, reader: Reader) -> Weights:
    specs = {
        typed(name, str): WeightSpec(
            tuple(index(size, 2**63) for size in shape),
            values.enum(dtype, torch.dtype),
            typed(source, str, None),
        )
        for name, shape, dtype, source in data["entries"]
    }
    digests = {name: typed(text, str) for name, text in data["digests"].items()}
    held = {name: reader.tensor(x | {"device": "cpu"}) for name, x in data["values"].items()}
    sources = {spec.source for spec in specs.values()} - {None}
    if (
        sources != digests.keys()
        or not sources <= specs.keys()
        or held.keys() not in (sources, set())
    ):
        raise ValueError("its weights differ in their names")
    if any((x.shape, x.dtype) != specs[name][:2] for name, x in held.items()):
        raise ValueError("a weight has another shape or type than its entry")
    return Weights(specs, held, digests, typed(data["adapters"], str))


def encode_derivations(derivations: Derivations, writer: Writer) -> dict[str, Any]:
    positions = {name: i for i, name in enumerate(derivations.sources)}
    return {
        "graph": writer.graph(derivations.code),
        "sources": list(derivations.sources),
        "destinations": [
            [x.engine, x.position, [positions[name] for name in x.sources]]
            for x in derivations.destinations
        ],
    }


def decode_derivations(
    data: Any, reader: Reader, weights: Weights, variant: Variant
) -> Derivations:
    sources, constants = (
        tuple(typed(x, str) for x in data["sources"]),
        len(variant.program.attributes),
    )
    destinations = tuple(
        Destination(
            None if engine is None else index(engine, len(variant.engines)),
            index(number, constants if engine is None else 2**31),
            tuple(sources[index(i, len(sources))] for i in positions),
        )
        for engine, number, positions in data["destinations"]
    )
    graph = data["graph"]
    fits = (graph["inputs"], len(typed(graph["output"], list))) == (len(sources), len(destinations))
    if not fits or not weights.digests.keys() >= set(sources):
        raise ValueError("its derivations do not match its weights")
    return Derivations(reader.graph(graph), sources, destinations)
