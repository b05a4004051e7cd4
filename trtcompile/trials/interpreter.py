"""Runs FX nodes in PyTorch, at given sizes, and without touching the model's state."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import fx

from trtcompile.graph import facts
from trtcompile.graph.editing import ANY_STRIDES
from trtcompile.profiles.symbols import SYMBOLIC, Point, Symbols, evaluate

#: Is given a node and the values of its arguments, and returns its result.
Step = Callable[[fx.Node, Any, Any], Any]


def call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    return ANY_STRIDES.get(node.target, node.target)(*args, **kwargs)


def run_nodes(
    calls: Sequence[fx.Node],
    given: dict[fx.Node, Any],
    results: Sequence[Any],
    symbols: Symbols,
    point: Point,
    step: Step = call,
) -> list[Any]:
    """The values of `results`. Every other value is freed after its last use."""
    values = dict(given)
    last_use = {source: node for node in calls for source in node.all_input_nodes}
    kept: Collection[fx.Node] = {x for x in results if isinstance(x, fx.Node)}

    def resolve(argument: Any) -> Any:
        if isinstance(argument, SYMBOLIC):
            return evaluate(symbols.expr(argument), point)
        if not isinstance(argument, fx.Node):
            return argument
        return values[argument] if argument in values else facts.attribute(argument)

    for node in calls:
        values[node] = step(node, *fx.node.map_aggregate((node.args, node.kwargs), resolve))
        for source in node.all_input_nodes:
            if last_use[source] is node and source not in kept:
                values.pop(source, None)
    return list(map(resolve, results))


def run_graph(
    graph: fx.Graph,
    inputs: Sequence[Any],
    symbols: Symbols,
    point: Point,
    step: Step,
) -> list[Any]:
    """Runs a whole graph on copies of its buffers."""
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    given |= {node: facts.buffer[node].clone() for node in graph.nodes if facts.is_state(node)}
    results: Any = graph.output_node().args[0]
    return run_nodes(facts.calls(graph), given, results, symbols, point, step)
