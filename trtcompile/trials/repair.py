"""Finds the cheapest change of choices under which a failing part of a stage works."""

from collections.abc import Iterator, Sequence

from torch import fx

from trtcompile.artifact.choices import FORMS, Choices
from trtcompile.artifact.report import Repair
from trtcompile.compiler.engines import Draft
from trtcompile.errors import TrtCompileError
from trtcompile.graph import origins
from trtcompile.trials.blame import Suspect

#: How many changes of form are tried, and how many single ops are taken out, before all of them.
_MAX_FORMS, _MAX_OPS = 12, 4


def repair(suspect: Suspect, choices: Choices, problem: str) -> tuple[Choices, Repair]:
    """What to add to `choices`, and what to tell the user."""
    ops = suspect.smallest_part(choices)
    for decision, form, node in _other_forms(suspect, choices, ops):
        if not suspect.fails(ops, choices | _forms(decision, form, [node])):
            nodes = _with_repeats(suspect, choices, node, ops)
            remedy = f"{decision} takes the form {form!r}"
            return _forms(decision, form, nodes), _record(ops, nodes, problem, remedy)
    ranged = Choices({("optimum", ""): "ranged"})
    has_optima = suspect.job.symbols.ranges and choices | ranged != choices
    if has_optima and not suspect.fails(ops, choices | ranged):
        return ranged, Repair(describe(ops), problem, "no optimum has a profile of its own")
    if suspect.job.options.require_full_compilation:
        raise TrtCompileError(
            f"require_full_compilation is set, but no form of {describe(ops)} works: {problem}\n"
            "Drop the option to leave that much to PyTorch."
        )
    singles = ([op] for op in reversed(ops[-_MAX_OPS:]))
    works = (x for x in singles if not suspect.fails([op for op in ops if op not in x], choices))
    if culprit := next(works, None):
        nodes = _with_repeats(suspect, choices, culprit[0], ops)
    else:
        nodes = list(ops)
    reason = f"its engine was faulty: {problem[:200]}"
    change = Choices(in_torch=dict.fromkeys((node.name for node in nodes), reason))
    return change, _record(ops, nodes, problem, "it runs in PyTorch")


def describe(ops: Sequence[fx.Node]) -> str:
    if len(ops) > 6:
        return f"the {len(ops)} ops from {origins.locate(ops[0])} to {origins.locate(ops[-1])}"
    return " and ".join(map(origins.locate, ops))


def _other_forms(
    suspect: Suspect, choices: Choices, ops: Sequence[fx.Node]
) -> Iterator[tuple[str, str, fx.Node]]:
    """Those of the last op come first. None that an earlier repair has set comes again."""
    try:
        decisions = Draft(suspect.job, choices, suspect.stage.part(ops), "suspect").net.decisions
    except TrtCompileError:
        return
    nodes = {node.name: node for node in suspect.stage.calls}
    others = [
        (decision, form, nodes[site.node])
        for (decision, site), taken in reversed(decisions.items())
        for form in FORMS[decision]
        if site and form != taken and (decision, site.node) not in choices.forms
    ]
    # Barriers have half of the tries, or a run of cheap ops would use up all of them.
    barriers = [other for other in others if other[0] == "fusion"][: _MAX_FORMS // 2]
    yield from [other for other in others if other[0] != "fusion"][: _MAX_FORMS // 2] + barriers


def _forms(decision: str, form: str, nodes: Sequence[fx.Node]) -> Choices:
    return Choices({(decision, node.name): form for node in nodes})


def _with_repeats(
    suspect: Suspect, choices: Choices, node: fx.Node, ops: Sequence[fx.Node]
) -> list[fx.Node]:
    """The node, and those that have the same fault, as in the other layers of a deep model."""

    def surroundings(op: fx.Node) -> list[str]:
        neighbours = (*op.all_input_nodes, *op.users)
        return [origins.signature(op), *(origins.op_name(x) for x in neighbours if x.args)]

    same_op = [other for other in suspect.stage.ops if other.target is node.target]
    if len(ops) > 1:
        return [other for other in same_op if surroundings(other) == surroundings(node)]
    # An op that fails alone is cheap to try wherever it has other sizes or arguments.
    verdicts = {_arguments(node): True}
    for other in same_op:
        if _arguments(other) not in verdicts:
            verdicts[_arguments(other)] = suspect.fails([other], choices)
    return [other for other in same_op if verdicts[_arguments(other)]]


def _arguments(node: fx.Node) -> str:
    return f"{origins.signature(node)} {fx.node.map_arg((node.args, node.kwargs), lambda _: None)}"


def _record(ops: Sequence[fx.Node], nodes: Sequence[fx.Node], problem: str, remedy: str) -> Repair:
    more = f" and {len(nodes) - 1} more" if nodes[1:] else ""
    return Repair(describe(ops), problem, f"at {nodes[0].name!r}{more}, {remedy}")
