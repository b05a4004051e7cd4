"""An engine's checks as plain data."""

import math
import typing
from typing import Any

from trtcompile.artifact.bindings import EngineSpec
from trtcompile.artifact.checks import Call, Check, Excerpt, Fill, Tolerance
from trtcompile.artifact.format import values
from trtcompile.artifact.format.container import index, typed
from trtcompile.artifact.format.tables import decode_shapes


def encode(check: Check) -> dict[str, Any]:
    return {
        "profile": check.call.profile,
        "shapes": [list(shape) for shape in check.call.shapes],
        "fills": [list(fill) for fill in check.call.fills],
        "outputs": [
            {
                "shape": list(part.shape),
                "positions": list(part.positions),
                "values": values.encode(list(part.values)),
                "tolerance": list(part.tolerance),
            }
            for part in check.outputs
        ],
    }


def decode(data: Any, spec: EngineSpec) -> Check:
    profile = index(data["profile"], len(spec.table.names))
    shapes = decode_shapes(data["shapes"])
    fills = tuple(map(_decode_fill, data["fills"]))
    outputs = tuple(map(_decode_excerpt, data["outputs"]))
    inputs = zip(shapes, fills, spec.table.inputs, strict=True)
    ranks_agree = all(len(shape) == len(x.ranges[0]) for shape, _, x in inputs)
    if (
        len(outputs) != len(spec.outputs)
        or not ranks_agree
        or not spec.table.holds(shapes, profile)
    ):
        raise ValueError(f"a check does not fit {spec.name}")
    return Check(Call(profile, shapes, fills), outputs)


def _decode_fill(data: Any) -> Fill:
    kind, low, high = data
    if kind not in typing.get_args(typing.get_type_hints(Fill)["kind"]):
        raise ValueError(f"{kind!r} is no kind of input")
    if not _number(low) <= _number(high):
        raise ValueError(f"an input cannot lie in {low}..{high}")
    return Fill(kind, low, high)


def _decode_excerpt(data: Any) -> Excerpt:
    shape = tuple(index(size, 2**63) for size in data["shape"])
    pairs = list(zip(data["positions"], values.decode(data["values"]), strict=True))
    return Excerpt(
        shape,
        tuple(index(position, math.prod(shape)) for position, _ in pairs),
        tuple(_number(value) for _, value in pairs),
        Tolerance(*map(_number, data["tolerance"])),
    )


def _number(value: Any) -> Any:
    return typed(value, bool, int, float)
