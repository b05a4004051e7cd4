"""Joins the artifacts of several compilations of one model into one."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from trtcompile.artifact.artifact import Artifact
from trtcompile.errors import TrtCompileError
from trtcompile.profiles.table import ProfileTable


class Part(NamedTuple):
    """A compilation for some of a model's calls: those that `artifact.table` accepts."""

    artifact: Artifact
    #: The declared profile behind each profile of `artifact.table`. None may come twice, so the
    #: pieces of a profile that is split go into different parts.
    profiles: tuple[int, ...]
    #: Why it is worth a copy of the weights, for the report. The first part may need no reason.
    reason: str = ""


def joined(table: ProfileTable, parts: Sequence[Part]) -> Artifact:
    """One artifact with the declared `table`, whose conditions hold of every part.

    A call selects its declared profile, and then runs on the first part that lists that profile
    and whose ranges and conditions it meets. Buffers with the same name are shared.
    """
    artifacts = [part.artifact for part in parts]
    if any(x.signature.output != artifacts[0].signature.output for x in artifacts):
        raise TrtCompileError(
            "The model returns results of another structure for some shapes. "
            "Compile a model for each kind of result."
        )
    variants = [
        dataclasses.replace(variant, profiles=tuple(part.profiles[i] for i in variant.profiles))
        for part in parts
        for variant in part.artifact.variants
    ]
    reports = [x.report for x in artifacts]
    summaries = enumerate(engine for report in reports for engine in report.engines)
    report = dataclasses.replace(
        reports[-1],
        engines=tuple(dataclasses.replace(x, name=f"engine_{i}") for i, x in summaries),
        fallbacks=sum((x.fallbacks for x in reports), ()),
        in_floats=sum((x.in_floats for x in reports), ()),
        repairs=sum((x.repairs for x in reports), ()),
        tunings=sum((x.tunings for x in reports), ()),
        variants=sum((x.variants for x in reports), tuple(p.reason for p in parts if p.reason)),
    )
    state = {name: value for x in artifacts for name, value in x.state.items()}
    whole = dataclasses.replace(
        artifacts[-1], table=table, variants=tuple(variants), state=state, report=report
    )
    return whole.with_engines(
        dataclasses.replace(x, spec=dataclasses.replace(x.spec, name=f"engine_{i}"))
        for i, x in enumerate(whole.engines)
    )
