"""Makes a network of a stage and an engine of that, with errors that point at the user's line."""

import re
from collections.abc import Sequence

import torch
from torch import fx

from trtcompile.converters.translate import declare, translate
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.library import checked
from trtcompile.lowering import nodes
from trtcompile.network.build import build
from trtcompile.network.network import Network
from trtcompile.options import Options
from trtcompile.partition.split import Stage
from trtcompile.profiles.symbols import Symbols
from trtcompile.reference.evaluator import Evaluator
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.spec import EngineSpec


def convert(
    stage: Stage, outputs: Sequence[fx.Node], symbols: Symbols, options: Options
) -> Network:
    net = Network(symbols, trial=options.dryrun)
    with checked("define the network"):
        values = declare(net, stage.inputs)
        for node in stage.calls:
            try:
                translate(net, node, values, options.profiling_verbosity)
            except TrtCompileError as error:
                raise type(error)(f"At {nodes.describe(node)}: {error}") from error
        inputs, in_place = stage.inputs, stage.in_place
        for node in outputs:
            updates = inputs.index(node.all_input_nodes[0]) if node in in_place else None
            net.output(node.name, values[node], updates)
    return net


def build_engine(name: str, stage: Stage, net: Network, placement: Placement) -> Engine:
    try:
        plan = build(net, placement.options)
    except TensorRTError as error:
        if blamed := _named_in(str(error), stage):
            raise TensorRTError(f"At {blamed}: {error}") from error
        raise
    evaluator = None
    if placement.runtime == "reference":
        # Copies, so that like the plan they ignore later changes to the model.
        weights = {layer: list(map(torch.clone, held)) for layer, held in net.weights.items()}
        evaluator = Evaluator(net.definition, weights)
    return Engine(EngineSpec(name, net.table, tuple(net.outputs)), plan, placement, evaluator)


def _named_in(message: str, stage: Stage) -> str:
    """The ops whose layers a message names. For a fused group it names the first and the last."""
    by_name = {node.name: node for node in stage.calls}
    named = (by_name.get(name) for name in re.findall(r"(\w+)/\w+_\d+", message))
    return " and ".join(dict.fromkeys(nodes.describe(node) for node in named if node))
