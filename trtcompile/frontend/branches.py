"""Traces a model as often as it takes to cover its profiles: once, unless it branches on a size."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trtcompile.compiler.followers import followers
from trtcompile.errors import ProfileError
from trtcompile.frontend.assumptions import Assumptions, Limit, Place
from trtcompile.frontend.attributes import Changes
from trtcompile.frontend.declaration import Declaration
from trtcompile.frontend.export import Trace, Untraceable, export
from trtcompile.frontend.guards import declared_ranges, guards, specializations
from trtcompile.frontend.operand_types import check_operand_types
from trtcompile.frontend.probing import Prober
from trtcompile.frontend.unlifting import functional_graph
from trtcompile.graph import facts
from trtcompile.profiles.expressions import as_text
from trtcompile.profiles.input import Shape, profile_label
from trtcompile.profiles.region import Region
from trtcompile.profiles.symbols import Symbols
from trtcompile.profiles.table import ProfileTable
from trtcompile.target.target import Precision
from trtcompile.torch_internals import pytree
from trtcompile.trials.verify import Eager

#: Traces beyond one for each profile. Each costs a build, and a copy of the weights.
MAX_SPLITS = 8


class Branch(NamedTuple):
    """A trace, and the calls for which it stands for the model."""

    graph: fx.Graph
    region: Region
    output: pytree.TreeSpec
    changes: Changes | None
    #: Why the first trace does not serve these calls.
    reason: str


class _Task(NamedTuple):
    """Calls that no trace serves yet."""

    region: Region
    reason: str = ""
    #: Shapes in the region at which the model is known to run.
    example: tuple[Shape, ...] | None = None


@dataclass
class Tracer:
    """Traces a region, narrows it to where the trace holds, and queues the rest for new traces."""

    model: nn.Module | ExportedProgram
    declaration: Declaration
    table: ProfileTable
    device: torch.device
    precision: Precision
    eager: Eager | None
    #: Whether every branch in the profiles must be served. If not, calls are only checked.
    strict: bool
    #: By profile, the error to raise if no trace ends up serving it.
    _losses: dict[int, ProfileError] = field(default_factory=dict)

    def branches(self, whole: Region) -> list[Branch]:
        """Traces that together serve the region, each for the sizes that the others exclude."""
        found: list[Branch] = []
        tasks, budget = collections.deque([_Task(whole)]), len(whole.profiles) + MAX_SPLITS
        while tasks:
            branch, rest = self._attempt(task := tasks.popleft())
            if branch:
                found.append(branch)
            tasks += rest
            if len(found) + len(tasks) > budget:
                raise _too_many_traces((rest or [task])[-1].reason)
        served = {profile for branch in found for profile in branch.region.profiles}
        if (lost := set(whole.profiles) - served) and (self.strict or not found):
            label = profile_label(self.table.names, min(lost))
            raise self._losses.get(min(lost), ProfileError(f"No trace serves {label}."))
        if any(branch.output != found[0].output for branch in found):
            raise ProfileError(
                f"The model's results have another structure for some shapes. {found[-1].reason} "
                "Compile a model for each kind of result."
            )
        _share_state([branch.graph for branch in found])
        return found

    @property
    def _may_split(self) -> bool:
        return self.strict and self.eager is not None

    def _attempt(self, task: _Task) -> tuple[Branch | None, list[_Task]]:
        """A trace for the task, if any of it can be served, and what is left for other traces."""
        region = task.region
        try:
            branch, rest = self._branch(task, exact=False)
            # Export prefers larger example sizes, which may lie on the other side of a branch.
            is_settled = branch or not (rest or task.example)
            return (branch, rest) if is_settled else self._branch(task, exact=True)
        except (ProfileError, Untraceable):
            if not self._may_split or len(region.profiles) == 1:
                raise
        reason = task.reason or "No one trace of the model serves all of the profiles."
        return None, [_Task(region.only(i), reason) for i in range(len(region.profiles))]

    def _branch(self, task: _Task, exact: bool) -> tuple[Branch | None, list[_Task]]:
        region, rest = task.region, list[_Task]()
        trace = self._trace(task, exact)
        # Export leaves out the casts of an enclosing autocast; a second trace adds them.
        graph = functional_graph(trace.program, retrace=torch.is_autocast_enabled(self.device.type))
        check_operand_types(graph, self.table)
        if self._may_split:
            region = region.restated()
            for limit in self._fixed_by(trace, graph, region, in_branch=task.example is not None):
                axis, size = map(region.symbols.adopt, limit.relation.args)
                # Export fixed the axis at each size that it tried, so every size needs a trace.
                choices = (domain.values.get(axis, ()) for domain in region.symbols.domains)
                is_long = any(size in x and len(x) > 1 + MAX_SPLITS for x in choices)
                if is_long and limit.is_branch and not exact:
                    raise _too_many_traces(f"A trace needs {limit.text}.")
                region = self._narrowed(region, region, limit, rest)
            if not region.profiles:
                return None, rest
        region = region.restated(facts.input_shapes(graph))
        assumptions = self._assumptions(graph, region.symbols)
        branched = region  # narrowed by branches alone: sizes that fail here may work elsewhere
        ranges = [] if self.eager else declared_ranges(trace.program)
        for limit in assumptions.limits(ranges + guards(trace.program), trace.compared):
            if limit.place and limit.is_branch and self.strict and not self.eager:
                fix = "Narrow the profile, or compile the nn.Module, which can be traced again."
                raise assumptions.error(limit.place, limit.text, fix)
            tie = self._may_split and limit.is_branch and _mask_tie(graph, region.symbols, limit)
            limit = tie or limit
            region = self._narrowed(region, branched, limit, rest, assumptions)
            if limit.is_branch or tie:
                branched = branched.assuming(limit.relation, limit.text)
            if not region.profiles:
                return None, rest
            assumptions.symbols = region.symbols
        for node, reason in assumptions.misshapen().items():
            facts.unknown_shape[node] = reason
        return Branch(graph, region, trace.output, trace.changes, task.reason), rest

    def _trace(self, task: _Task, exact: bool) -> Trace:
        if isinstance(self.model, ExportedProgram):
            return Trace(self.model, self.model.call_spec.out_spec)
        example = task.example or (task.region.optimum() if exact else None)
        return export(self.model, self.declaration, task.region.table, self.device, example, exact)

    def _fixed_by(
        self, trace: Trace, graph: fx.Graph, region: Region, in_branch: bool
    ) -> Iterator[Limit]:
        """The axes that the trace fixes or ties, although the model runs at other sizes too.

        If it does not, the declared ranges are in error. A branch's ranges are only narrowed.
        """
        assumptions = self._assumptions(graph, region.symbols)
        for guard in specializations(trace.program, self.table, all_ties=in_branch):
            relation, text = region.symbols.adopt(guard.expr), as_text(guard.expr)
            if not assumptions.symbols.profiles:
                return
            place = assumptions.running(relation)
            # An op that ties two sizes also broadcasts a 1, which shows no other branch.
            if place and (guard.origin or all(place.point[x] > 1 for x in relation.free_symbols)):
                origin = guard.origin or "a trace at equal sizes"
                yield Limit(guard.expr, f"{text} (from {origin})", place, is_branch=True)
            elif in_branch:
                anywhere = Place(region.profiles[0], region.symbols.domains[0].best)
                yield Limit(guard.expr, text, anywhere, is_branch=False)
            else:
                continue
            assumptions.symbols = assumptions.symbols.assuming(relation)

    def _narrowed(
        self,
        region: Region,
        branched: Region,
        limit: Limit,
        rest: list[_Task],
        blaming: Assumptions | None = None,
    ) -> Region:
        """The part within the limit. At a branch, the other side of `branched` joins `rest`."""
        if limit.place is None:
            return region.checking(limit.relation, limit.text)
        if limit.is_branch and self._may_split:
            beyond = branched.assuming(opposite := ~limit.relation, as_text(opposite))
            reason = f"Traced again for {as_text(opposite)}, since a trace needs {limit.text}."
            if beyond.profiles:
                example = tuple(region.symbols.shapes(limit.place.point))
                rest.append(_Task(beyond.restated(), reason, example))
        within = region.assuming(limit.relation, limit.text)
        for profile, domain in zip(region.profiles, region.symbols.domains, strict=True):
            if blaming and profile not in within.profiles:
                fix = "No size in that profile has that, so declare others."
                self._losses[profile] = blaming.error(Place(profile, domain.best), limit.text, fix)
        return within

    def _assumptions(self, graph: fx.Graph, symbols: Symbols) -> Assumptions:
        leaves = [leaf for _, leaf in self.declaration.variables]
        prober = Prober(graph, self.table, symbols, self.device, self.precision, leaves, self.eager)
        return Assumptions(prober, symbols)


def _mask_tie(graph: fx.Graph, symbols: Symbols, limit: Limit) -> Limit | None:
    """Requires a mask to be as long as what it masks, where other lengths need a new trace."""
    relation = symbols.adopt(limit.relation)
    followed = followers(graph, symbols, relation.free_symbols, ())
    if len(followed) != 1 or relation.xreplace(followed) is not sympy.true:
        return None
    ((mask, masked),) = followed.items()
    text = f"{mask} == {masked}, since they are declared alike"
    return Limit(sympy.Eq(mask, masked), text, limit.place, is_branch=False)


def _too_many_traces(reason: str) -> ProfileError:
    return ProfileError(
        f"The profiles need more than {MAX_SPLITS} further traces of the model. {reason} Declare "
        "only the sizes that you need, or rewrite that code so that it takes any size: for "
        "example, torch.sym_int(n) and n ** 0.5 in place of int(n) and math.sqrt(n)."
    )


def _share_state(graphs: list[fx.Graph]) -> None:
    """A buffer that one trace writes to is no constant in the traces that only read it."""
    held = [node for graph in graphs for node in graph.find_nodes(op="get_attr")]
    written = {node.target for node in held if facts.is_state(node)}
    for node in held:
        if node.target in written and facts.constant(node) is not None:
            facts.buffer[node] = facts.constant.pop(node)
