"""Writes the PyTorch side of a split graph: the ops that fell back, and the calls to engines."""

import contextlib
import copy
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from trtcompile.artifact.program import Program, ProgramGraph
from trtcompile.artifact.results import Result
from trtcompile.errors import Unsupported
from trtcompile.graph import aliasing, facts, kinds
from trtcompile.graph.editing import ANY_STRIDES
from trtcompile.graph.kinds import aten, is_write_back
from trtcompile.partition.split import Stage
from trtcompile.profiles.formula import OPERATORS, Formula
from trtcompile.profiles.symbols import SYMBOLIC, Symbols

_UNCAPTURABLE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class ProgramWriter:
    """Is given the stages in order, and then yields the `Program`."""

    def __init__(self, source: fx.Graph, symbols: Symbols, device: torch.device) -> None:
        self._source, self._symbols, self._device = source, symbols, device
        self._program = ProgramGraph()
        self._graph = graph = self._program.graph
        inputs = source.find_nodes(op="placeholder")
        self._state = list(filter(facts.is_state, source.nodes))
        self._values = {node: graph.placeholder(node.name) for node in (*inputs, *self._state)}
        self._inputs = [self._values[node] for node in inputs]
        self._attributes: dict[str, Any] = {}
        self._sizes: dict[Formula, fx.Node] = {}
        self._written_in_place: set[Any] = set()
        self._num_engines = 0
        self._capturable = True

    def run_in_torch(self, stage: Stage) -> None:
        for node in stage.calls:
            if is_write_back(node) and node.args[1] in self._written_in_place:
                self._values[node] = self._value(node.args[0])
                continue
            args, kwargs = fx.node.map_aggregate((node.args, dict(node.kwargs)), self._value)
            target = ANY_STRIDES.get(node.target, node.target)
            self._values[node] = self._graph.create_node(
                "call_function", target, args, kwargs, node.name
            )
            self._capturable &= self._can_capture(node)

    def run_in_engine(self, stage: Stage, sizes: Sequence[sympy.Expr]) -> None:
        graph = self._graph
        inputs = [self._value(node) for node in stage.inputs]
        inputs += [self._size(self._symbols.formula(size)) for size in sizes]
        results = self._program.call_engine(self._num_engines, inputs)
        results.meta["results"] = self._results(stage.outputs)
        for index, node in enumerate(stage.outputs):
            self._values[node] = graph.call_function(operator.getitem, (results, index))
        self._written_in_place |= stage.in_place
        self._num_engines += 1

    def finish(self) -> tuple[Program, tuple[torch.Tensor, ...]]:
        """The program, and the first values of its state."""
        output = self._source.output_node()
        for node in output.all_input_nodes:
            if facts.constant(node) is not None:  # the caller may write to what it is given
                self._values[node] = self._graph.call_function(
                    aten.clone.default, (self._value(node),)
                )
        self._graph.output([self._value(result) for result in output.args[0]])  # type: ignore[union-attr]
        inputs = self._source.find_nodes(op="placeholder")
        written = {node.args[0] for node in facts.calls(self._source) if is_write_back(node)}
        mutated = tuple(index for index, node in enumerate(inputs) if node in written)
        owners = [list(aliasing.view_chain(node))[-1] for node in output.all_input_nodes]
        fresh = len(set(owners)) == len(owners) and all(o.op == "call_function" for o in owners)
        program = Program(
            fx.GraphModule(self._attributes, self._graph),
            tuple(str(node.target) for node in self._state),
            mutated,
            capturable=self._capturable and fresh and not mutated,
            results=self._results(output.args[0]),
        )
        return program, tuple(facts.buffer[node] for node in self._state)

    def _results(self, outputs: Any) -> tuple[Result, ...] | None:
        def formula(size: Any) -> Formula:
            if not isinstance(size, SYMBOLIC):
                return size
            with contextlib.suppress(Unsupported):
                if self._symbols.knows(size):
                    return self._symbols.formula(self._symbols.expr(size))
            return None

        results = []
        for value in map(facts.traced, outputs):
            if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                results.append(Result(value.dtype, tuple(map(formula, value.shape))))
            elif torch.is_tensor(value) or (value is not None and formula(value) is None):
                return None
            else:
                results.append(Result(None, (formula(value),)))
        return tuple(results)

    def _value(self, argument: Any) -> Any:
        if isinstance(argument, SYMBOLIC):
            return self._size(self._symbols.formula(self._symbols.expr(argument)))
        if not isinstance(argument, fx.Node):
            return argument
        if argument not in self._values:
            value = facts.constant(argument)
            self._attributes[argument.name] = (
                _portable(facts.subgraph[argument]) if value is None else value.detach().clone()
            )
            self._values[argument] = self._graph.create_node("get_attr", argument.name)
        return self._values[argument]

    def _size(self, formula: Formula) -> Any:
        if not isinstance(formula, tuple):
            return formula
        if (key := repr(formula)) not in self._sizes:  # by text, since 2 == 2.0
            name, *operands = formula
            if name != "size":
                node = self._graph.call_function(OPERATORS[name], tuple(map(self._size, operands)))
            elif self._symbols.is_int(operands[0]):
                node = self._inputs[operands[0]]
            else:
                node = self._graph.call_method("size", (self._inputs[operands[0]], operands[1]))
            self._sizes[key] = node
        return self._sizes[key]

    def _can_capture(self, node: fx.Node) -> bool:
        """Whether the call surely does nothing but launch kernels, the same ones for one shape."""
        if not kinds.is_core(node):
            return node.target is operator.getitem
        results = facts.tensors(node)
        operands = [x for source in facts.variable_inputs(node) for x in facts.tensors(source)]
        operands += [x for s in node.all_input_nodes for x in facts.tensors(s) if x.ndim]
        if lists := kinds.index_lists(node.target):
            # Only indexing by a mask reads back how many elements it selects.
            indices = (x for x in facts.traced(node.args[lists[0]]) if x is not None)
            reads_back = any(x.dtype in (torch.bool, torch.uint8) for x in indices)
        else:
            reads_back = bool(_UNCAPTURABLE_TAGS.intersection(node.target.tags))  # type: ignore[union-attr]
        return (
            bool(results)
            and not (kinds.is_random(node) or facts.unknown_shape(node) or reads_back)
            and kinds.packet(node.target) not in kinds.LINEAR_ALGEBRA
            and all(x.device == self._device for x in results + operands)
        )


def _portable(subgraph: Any) -> Any:
    """A copy of a branch or loop body that assumes nothing about strides or the device."""
    if not isinstance(subgraph, fx.GraphModule):
        return subgraph
    graph = copy.deepcopy(subgraph.graph)
    for node in list(graph.nodes):
        node.meta = {}
        node.target = ANY_STRIDES.get(node.target, node.target)
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
    targets = [str(node.target) for node in graph.find_nodes(op="get_attr")]
    return fx.GraphModule({t: _portable(operator.attrgetter(t)(subgraph)) for t in targets}, graph)
