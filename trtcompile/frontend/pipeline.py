"""Takes a checked graph through lowering, partitioning and building, to a compiled module."""

import logging
import warnings

import torch
from torch import fx

from trtcompile.diagnostics.report import EngineSummary, Fallback, Report
from trtcompile.errors import TrtCompileError, TrtCompileWarning
from trtcompile.frontend.dump import Dump
from trtcompile.frontend.stages import build_engine, convert
from trtcompile.lowering import nodes
from trtcompile.lowering.caches import update_caches_in_place
from trtcompile.lowering.folding import fold_constants
from trtcompile.lowering.precision import mix_precision, quantize_weights
from trtcompile.lowering.rewrites import rewrite
from trtcompile.lowering.sizes import inline_sizes
from trtcompile.partition.host import HostWriter
from trtcompile.partition.split import Stage, split
from trtcompile.partition.support import Support, is_listed
from trtcompile.profiles.symbols import Symbols
from trtcompile.profiles.table import ProfileTable
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.signature import Signature

log = logging.getLogger(__name__)


def compile_graph(
    graph: fx.Graph,
    signature: Signature,
    table: ProfileTable,
    symbols: Symbols,
    placement: Placement,
) -> tuple[CompiledModule, list[Stage]]:
    """Lowers `graph` in place. Also returns the stage of each engine."""
    options, device = placement.options, placement.device
    dump = Dump(options.debug_dir)

    def keep(node: fx.Node) -> bool:
        """Whether lowering must leave the node as it is, for PyTorch to run."""
        return "unsized" in node.meta or is_listed(node, options.torch_executed_ops)

    inline_sizes(graph, symbols)
    fold_constants(graph, keep)
    rewrite(graph, keep)
    if options.precision not in (None, torch.float32):
        mix_precision(graph, options.precision, keep)
    if options.weight_dtype:
        quantize_weights(graph, keep)
    update_caches_in_place(graph, keep)

    support = Support(symbols, device, options.torch_executed_ops)
    full = options.require_full_compilation
    stages, reasons = split(graph, support, 1 if full else options.min_block_size)
    if full and reasons and not options.dryrun:
        listed = dict.fromkeys(
            f"  {f.op}: {f.reason} {f.source}" for f in _fallbacks(graph, reasons)
        )
        raise TrtCompileError(
            "require_full_compilation is set, but these ops must stay in PyTorch:\n"
            + "\n".join(listed)
            + "\nRewrite them, register converters, or drop the option."
        )

    host = HostWriter(graph, symbols, device)
    engines: list[Engine] = []
    summaries: list[EngineSummary] = []
    built: list[Stage] = []
    for number, stage in enumerate(stages):
        engine = None
        name = f"engine_{len(summaries)}" if stage.in_engine else "pytorch"
        dump.graph(f"{number}_{name}", stage)
        if stage.in_engine:
            try:
                with dump.build_log(f"{number}_{name}"):
                    net = convert(stage, stage.outputs, symbols, options)
                    engine = None if options.dryrun else build_engine(name, stage, net, placement)
            except TrtCompileError as error:
                span = f"the {len(stage.ops)} ops from {nodes.describe(stage.ops[0])} on"
                if full:
                    raise TrtCompileError(
                        f"Building an engine for {span} failed. {error}"
                    ) from error
                warnings.warn(
                    f"Running {span} in PyTorch. {error}", TrtCompileWarning, stacklevel=2
                )
                reasons |= dict.fromkeys(stage.ops, f"its engine did not build: {str(error)[:200]}")
            else:
                size = len(engine.plan) if engine else None
                summaries.append(EngineSummary(name, len(stage.ops), size, net.table))
        if engine:
            engines.append(engine)
            built.append(stage)
            host.run_in_engine(stage, net.size_inputs)
        else:
            host.run_in_torch(stage)

    report = Report(tuple(summaries), _fallbacks(graph, reasons))
    compiled = CompiledModule(signature, table, *host.finish(), engines, report, placement)
    if log.isEnabledFor(logging.INFO):
        log.info("%s", compiled.report)
    if options.debug_dir is not None:
        dump.write("report.json", compiled.report.to_json())
    return compiled, built


def _fallbacks(graph: fx.Graph, reasons: dict[fx.Node, str]) -> tuple[Fallback, ...]:
    fell_back = (node for node in graph.nodes if node in reasons)
    return tuple(Fallback(nodes.op_name(n), reasons[n], nodes.source_line(n)) for n in fell_back)
