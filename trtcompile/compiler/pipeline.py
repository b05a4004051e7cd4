"""The compiler: lowers a graph, partitions it, builds its engines, and writes its program."""

import copy
import functools
import warnings

import torch
from torch import fx

from trtcompile.artifact.artifact import Artifact, EngineArtifact
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.report import EngineSummary, Fallback, Report
from trtcompile.compiler.dump import Dump
from trtcompile.compiler.engines import build_engine, convert
from trtcompile.compiler.job import Job
from trtcompile.compiler.program_writer import ProgramWriter
from trtcompile.errors import TrtCompileError, TrtCompileWarning
from trtcompile.graph import facts, origins
from trtcompile.lowering.folding import fold_constants
from trtcompile.lowering.kv_cache import update_caches_in_place
from trtcompile.lowering.precision import mix_precision, quantize_weights
from trtcompile.lowering.projections import join_projections
from trtcompile.lowering.rewrites import rewrite
from trtcompile.lowering.sizes import inline_sizes
from trtcompile.network.network import Network
from trtcompile.partition.split import Stage, split
from trtcompile.partition.support import Support, is_listed
from trtcompile.target.quirks import Quirk


def compile_graph(job: Job, choices: Choices) -> Artifact:
    options, dump = job.options, Dump(job.options.debug_dir)
    graph = lower(job, choices)
    stages, reasons = partition(job, choices, graph)
    writer = ProgramWriter(graph, job.symbols, job.device)
    engines: list[EngineArtifact] = []
    summaries: list[EngineSummary] = []
    for number, stage in enumerate(stages):
        engine = None
        name = f"engine_{len(summaries)}" if stage.in_engine else "pytorch"
        dump.graph(f"{number}_{name}", stage)
        if stage.in_engine:
            try:
                with dump.build_log(f"{number}_{name}"):
                    net = convert(job, choices, stage, stage.outputs)
                    engine = None if options.dryrun else build_engine(job, name, stage, net)
            except TrtCompileError as error:
                span = f"the {len(stage.ops)} ops from {origins.describe(stage.ops[0])} on"
                if options.require_full_compilation:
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
            writer.run_in_engine(stage, net.size_inputs)
        else:
            writer.run_in_torch(stage)
    program, state = writer.finish()
    report = Report(tuple(summaries), _fallbacks(graph, reasons), str(job.target))
    dump.report(report)
    return Artifact(
        job.signature,
        job.table,
        program,
        tuple(engines),
        state,
        job.device,
        job.target.library,
        options,
        choices,
        report,
    )


def lower(job: Job, choices: Choices) -> fx.Graph:
    graph, options, target = copy.deepcopy(job.graph), job.options, job.target

    def keep(node: fx.Node) -> bool:
        """Whether lowering must leave the node as it is, for PyTorch to run."""
        return bool(facts.unknown_shape(node)) or is_listed(node, options.torch_executed_ops)

    inline_sizes(graph, job.symbols)
    fold_constants(graph, keep)
    rewrite(graph, keep)
    if choices.takes("projections", "joined", target.has(Quirk.WEIGHTS_PER_PROFILE)):
        float32_bias = choices.takes("linear.bias", "float32", target.has(Quirk.UNFUSED_HALF_BIAS))
        join_projections(graph, keep, float32_bias)
    if options.precision not in (None, torch.float32):
        mix_precision(graph, options.precision, keep)
    if options.weight_dtype:
        quantize_weights(graph, keep)
    update_caches_in_place(graph, keep)
    return graph


def partition(
    job: Job, choices: Choices, graph: fx.Graph
) -> tuple[list[Stage], dict[fx.Node, str]]:
    """The stages in execution order, and why each op that stays in PyTorch does."""
    options, full = job.options, job.options.require_full_compilation
    new_network = functools.partial(Network, job.symbols, job.target, choices)
    support = Support(new_network, job.symbols, job.device, options.torch_executed_ops)
    stages, reasons = split(graph, support, 1 if full else options.min_block_size, choices.in_torch)
    if full and reasons and not options.dryrun:
        listed = dict.fromkeys(
            f"  {f.op}: {f.reason} {f.source}" for f in _fallbacks(graph, reasons)
        )
        raise TrtCompileError(
            "require_full_compilation is set, but these ops must stay in PyTorch:\n"
            + "\n".join(listed)
            + "\nRewrite them, register converters, or drop the option."
        )
    return stages, reasons


def _fallbacks(graph: fx.Graph, reasons: dict[fx.Node, str]) -> tuple[Fallback, ...]:
    fell_back = (node for node in graph.nodes if node in reasons)
    return tuple(
        Fallback(origins.op_name(n), reasons[n], origins.source_line(n)) for n in fell_back
    )
