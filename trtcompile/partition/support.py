"""Finds out which nodes can run in TensorRT, by converting each into a network of its own."""

import logging
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from trtcompile.converters.interpreter.translate import declare, translate
from trtcompile.converters.registry import CONVERTERS
from trtcompile.errors import TrtCompileError
from trtcompile.graph import facts, kinds, provenance
from trtcompile.network.network import Network
from trtcompile.network.recorder import MAX_RANK
from trtcompile.partition.decompose import core_ops, expansions
from trtcompile.profiles.symbols import Symbols
from trtcompile.target.library import DTYPES, checked
from trtcompile.torch_internals import HigherOrderOperator, OpOverload

log = logging.getLogger(__name__)


def is_listed(node: fx.Node, ops: Collection[str]) -> bool:
    """Whether `ops` names the call, or what `run_decompositions` would have made of it."""
    if not ops or not isinstance(node.target, OpOverload):
        return isinstance(node.target, HigherOrderOperator) and node.target.name() in ops
    return any(
        str(op) in ops or str(op.overloadpacket) in ops for op in (node.target, *core_ops(node))
    )


class Support:
    """Tries each node's converter, and then its decompositions. It caches the verdicts."""

    def __init__(
        self,
        new_network: Callable[[], Network],
        symbols: Symbols,
        device: torch.device,
        excluded: Collection[str],
    ) -> None:
        self._new_network, self._symbols = new_network, symbols
        self._device, self._excluded = device, excluded
        #: For each node that converts only as simpler ops, the graph of those. The node stays
        #: whole in its own graph, so whatever falls back is the op that the user wrote.
        self.expansions: dict[fx.Node, fx.Graph] = {}
        self._trials: dict[str, str | None] = {}

    def examine(self, node: fx.Node, within: tuple[Any, ...] = ()) -> str | None:
        """Returns why the node must stay in PyTorch, if it must, and notes its expansion."""
        if reason := self._general_refusal(node):
            return reason
        op = node.target
        reason = self._try_converter(node) if op in CONVERTERS else "it has no converter"
        if reason is None or op in within:
            return reason
        for graph in expansions(node, self._symbols):
            steps = [step for step in facts.calls(graph) if step.target is not operator.getitem]
            refusals = ((step, self.examine(step, (*within, op))) for step in steps)
            step, cause = next(((s, cause) for s, cause in refusals if cause), (None, None))
            if step is None:
                self.expansions[node] = graph
                return None
            if op not in CONVERTERS and cause != reason:
                reason = f"it needs {step.target}, and {cause}"
        return reason

    def _general_refusal(self, node: fx.Node) -> str | None:
        if is_listed(node, self._excluded):
            return "it is in torch_executed_ops"
        for source in (node, *node.all_input_nodes):
            if reason := facts.unknown_shape(source):
                return reason
        if kinds.is_random(node):
            return "it is random"
        if not isinstance(node.target, OpOverload) or not facts.tensors(node):
            return "it has no converter"
        if kinds.mutates(node):
            return "it writes in place"
        variables = facts.variable_inputs(node)
        if not all(isinstance(source.meta.get("val"), torch.Tensor) for source in variables):
            return "an argument is known only at run time"
        for x in (x for source in (node, *variables) for x in facts.tensors(source)):
            if x.dtype not in DTYPES or x.layout != torch.strided:
                return f"TensorRT has no {x.layout if x.dtype in DTYPES else x.dtype}"
            if x.ndim > MAX_RANK:
                return f"TensorRT allows rank {MAX_RANK} at most"
            if x.device != self._device:
                return f"it uses a tensor on {x.device}"
        return None

    def _try_converter(self, node: fx.Node) -> str | None:
        if (key := _trial_key(node)) not in self._trials:
            net = self._new_network()
            try:
                with checked("take its inputs"):
                    values = declare(net, facts.variable_inputs(node))
                translate(net, node, values, {})
                self._trials[key] = None
            except TrtCompileError as error:
                self._trials[key] = str(error)
            except Exception as error:
                log.debug("the converter of %s failed", node.target, exc_info=True)
                self._trials[key] = f"its converter raised {error!r}"
        return self._trials[key]


def _trial_key(node: fx.Node) -> str:
    """Equal for calls that convert alike, such as those of a model's repeated layers."""

    def describe(source: fx.Node) -> Any:
        fake, value = source.meta["val"], facts.constant(source)
        if value is not None and value.numel() == 1 and not provenance.sources(value):
            return fake.dtype, tuple(fake.shape), str(value.item())  # as `fmod` reads its divisor
        if value is not None and not value.is_floating_point():
            return source.name, id(value)  # a converter may look into constant indices
        return fake.dtype, tuple(fake.shape), value is None

    arguments = fx.node.map_arg((node.args, node.kwargs), describe)
    return repr((node.target, arguments, sorted(facts.used_outputs(node))))
