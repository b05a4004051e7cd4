"""Profile tables, engine bindings, choices and the report, as plain data."""

from typing import Any

import torch

from trtcompile.artifact.bindings import EngineSpec, OutputSpec
from trtcompile.artifact.choices import FORMS, Choices
from trtcompile.artifact.format import values
from trtcompile.artifact.format.container import index, typed
from trtcompile.artifact.padding import Cut
from trtcompile.artifact.report import EngineSummary, Fallback, Repair, Report, Tuning
from trtcompile.artifact.results import Result
from trtcompile.profiles.buckets import Buckets
from trtcompile.profiles.formula import OPERATORS, Formula
from trtcompile.profiles.input import Range, Shape, ShapeRange
from trtcompile.profiles.table import Condition, InputSpec, ProfileTable


def encode_table(table: ProfileTable) -> dict[str, Any]:
    inputs = [
        {
            "name": spec.name,
            "dtype": spec.dtype and values.enum_name(spec.dtype),
            "ranges": [[list(axis) for axis in shape] for shape in spec.ranges],
            "buckets": spec.buckets and _encode_buckets(spec.buckets),
        }
        for spec in table.inputs
    ]
    conditions = [{"holds": _encode_formula(c.holds), "text": c.text} for c in table.conditions]
    return {"profiles": list(table.names), "inputs": inputs, "conditions": conditions}


def decode_table(data: Any) -> ProfileTable:
    names = tuple(typed(name, str, None) for name in typed(data["profiles"], list))
    if not names:
        raise ValueError("it has no profile")
    inputs = tuple(_decode_input(entry, len(names)) for entry in typed(data["inputs"], list))
    conditions = tuple(
        Condition(_decode_formula(entry["holds"], inputs), typed(entry["text"], str))
        for entry in typed(data["conditions"], list)
    )
    return ProfileTable(names, inputs, conditions)


def encode_spec(spec: EngineSpec) -> dict[str, Any]:
    outputs = [
        {"name": out.name, "dtype": values.enum_name(out.dtype), "updates": out.updates}
        for out in spec.outputs
    ]
    fixed = [list(map(list, shapes)) for shapes in spec.fixed]
    return {
        "name": spec.name,
        "table": encode_table(spec.table),
        "outputs": outputs,
        "fixed": fixed,
    }


def decode_spec(data: Any) -> EngineSpec:
    table = decode_table(data["table"])
    outputs = tuple(
        OutputSpec(
            typed(out["name"], str),
            values.enum(out["dtype"], torch.dtype),
            None if out["updates"] is None else index(out["updates"], len(table.inputs)),
        )
        for out in typed(data["outputs"], list)
    )
    fixed = tuple(map(decode_shapes, data.get("fixed", [])))
    if not all(any(table.accepts(x, i) for i in range(len(table.names))) for x in fixed):
        raise ValueError("a fixed shape lies in no profile")
    return EngineSpec(typed(data["name"], str), table, outputs, fixed)


def decode_shapes(data: Any) -> tuple[Shape, ...]:
    return tuple(tuple(typed(size, int) for size in shape) for shape in data)


def encode_cut(cut: Cut) -> list[Any]:
    return [cut.output, cut.axis, _encode_formula(cut.size)]


def decode_cut(data: Any, table: ProfileTable, num_outputs: int) -> Cut:
    output, axis, size = data
    axis = None if axis is None else index(axis, 64)
    return Cut(index(output, num_outputs), axis, _decode_formula(size, table.inputs))


def encode_result(result: Result) -> list[Any]:
    dtype = result.dtype and values.enum_name(result.dtype)
    return [dtype, list(map(_encode_formula, result.shape))]


def decode_result(data: Any, table: ProfileTable) -> Result:
    name, sizes = data
    dtype = None if name is None else values.enum(name, torch.dtype)
    if not dtype and len(sizes) != 1:
        raise ValueError("an output that is no tensor has one value")
    shape = (
        _decode_formula(size, table.inputs) if isinstance(size, list) else values.decode(size)
        for size in typed(sizes, list)
    )
    return Result(dtype, tuple(shape))


def encode_report(report: Report) -> dict[str, Any]:
    return {
        "engines": [
            {
                "name": e.name,
                "ops": e.num_ops,
                "bytes": e.plan_bytes,
                "table": encode_table(e.table),
                "fixed": e.num_fixed,
            }
            for e in report.engines
        ],
        "fallbacks": [
            {"op": f.op, "reason": f.reason, "source": f.source} for f in report.fallbacks
        ],
        "in_floats": [[f.op, f.reason, f.source] for f in report.in_floats],
        "target": report.target,
        "repairs": [[r.ops, r.problem, r.remedy] for r in report.repairs],
        "variants": list(report.variants),
        "tunings": list(map(encode_tuning, report.tunings)),
    }


def decode_report(data: Any) -> Report:
    engines = tuple(
        EngineSummary(
            typed(e["name"], str),
            typed(e["ops"], int),
            typed(e["bytes"], int),
            decode_table(e["table"]),
            num_fixed=typed(e.get("fixed", 0), int),
        )
        for e in typed(data["engines"], list)
    )
    fallbacks = tuple(
        Fallback(*(typed(f[key], str) for key in ("op", "reason", "source")))
        for f in typed(data["fallbacks"], list)
    )
    repairs = tuple(Repair(*(typed(x, str) for x in r)) for r in data.get("repairs", []))
    variants = tuple(typed(reason, str) for reason in data.get("variants", []))
    tunings = tuple(map(decode_tuning, data.get("tunings", [])))
    target = typed(data.get("target", ""), str)
    in_floats = tuple(Fallback(*(typed(x, str) for x in f)) for f in data.get("in_floats", []))
    return Report(engines, fallbacks, target, repairs, variants, tunings, in_floats=in_floats)


def encode_tuning(tuning: Tuning) -> list[Any]:
    return [tuning.profile, list(map(list, tuning.candidates)), tuning.kept, tuning.tensorrt_share]


def decode_tuning(data: Any) -> Tuning:
    profile, listed, kept, share = data
    candidates = tuple((typed(name, str), typed(result, float, str)) for name, result in listed)
    return Tuning(typed(profile, str), candidates, index(kept, len(listed)), typed(share, float))


def encode_choices(choices: Choices) -> dict[str, Any]:
    forms = [[decision, place, form] for (decision, place), form in choices.forms.items()]
    return {"forms": forms, "in_torch": dict(choices.in_torch)}


def decode_choices(data: Any) -> Choices:
    """Leaves out forms that this version does not know, since the plans do not depend on them."""
    forms = {(d, typed(p, str)): f for d, p, f in data["forms"] if f in FORMS.get(d, ())}
    return Choices(forms, {node: typed(why, str) for node, why in data["in_torch"].items()})


def _decode_input(data: Any, num_profiles: int) -> InputSpec:
    name = typed(data["name"], str)
    dtype = None if data["dtype"] is None else values.enum(data["dtype"], torch.dtype)
    ranges = tuple(
        tuple(Range(*(typed(size, int) for size in axis)) for axis in typed(shape, list))
        for shape in typed(data["ranges"], list)
    )
    ranks, lowest = {len(shape) for shape in ranges}, 0 if dtype else -(2**63)
    ordered = all(lowest <= r.min <= r.opt <= r.max < 2**63 for shape in ranges for r in shape)
    if len(ranges) != num_profiles or len(ranks) != 1 or not (dtype or ranks == {1}) or not ordered:
        raise ValueError(f"input {name!r} does not have one valid range for each profile and axis")
    buckets = data.get("buckets")
    return InputSpec(name, dtype, ranges, buckets and _decode_buckets(buckets, ranges))


def _encode_buckets(buckets: Buckets) -> dict[str, Any]:
    axes = [[axis, list(sizes)] for axis, sizes in buckets.axes]
    return {"axes": axes, "pad_value": values.encode(buckets.pad_value)}


def _decode_buckets(data: Any, ranges: tuple[ShapeRange, ...]) -> Buckets:
    axes = tuple(
        (index(axis, len(ranges[0])), tuple(sorted(typed(size, int) for size in sizes)))
        for axis, sizes in data["axes"]
    )
    if any(sizes[-1] < shape[axis].max for axis, sizes in axes for shape in ranges):
        raise ValueError("an axis's buckets do not reach its maximum")
    return Buckets(axes, typed(values.decode(data["pad_value"]), bool, int, float))


def _encode_formula(formula: Formula) -> Any:
    if isinstance(formula, tuple):
        return [formula[0], *map(_encode_formula, formula[1:])]
    return values.encode(formula)


def _decode_formula(data: Any, inputs: tuple[InputSpec, ...]) -> Formula:
    if not isinstance(data, list):
        return typed(values.decode(data), bool, int, float)
    name, *operands = data
    if name == "size":
        which, axis = operands
        return name, which, index(axis, len(inputs[index(which, len(inputs))].ranges[0]))
    if name not in OPERATORS:
        raise ValueError(f"it names {name!r}, which is no size arithmetic")
    return name, *(_decode_formula(operand, inputs) for operand in operands)
