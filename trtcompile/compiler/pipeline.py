"""The compiler: lowers a graph, partitions it, builds its engines, and writes its program."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import torch
from torch import fx

from trtcompile.artifact.artifact import Artifact, EngineArtifact, Variant
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.report import EngineSummary, Fallback, Report
from trtcompile.compiler.dump import Dump
from trtcompile.compiler.engines import Draft
from trtcompile.compiler.job import Job
from trtcompile.compiler.outputs import cuts, layouts
from trtcompile.compiler.passes import lower
from trtcompile.compiler.program_writer import ProgramWriter
from trtcompile.errors import TrtCompileError
from trtcompile.graph import origins
from trtcompile.graph.provenance import Tape, unobserved
from trtcompile.lowering.quantization.sites import in_floats
from trtcompile.network.network import Network
from trtcompile.partition.split import Stage, split
from trtcompile.partition.support import Support
from trtcompile.profiles.table import Shapes


class StageFailure(TrtCompileError):
    """A stage got no engine, for the reason that is this error's cause."""

    def __init__(self, stage: Stage, draft: Draft | None) -> None:
        super().__init__(f"The ops from {origins.describe(stage.ops[0])} on got no engine.")
        self.stage, self.draft = stage, draft


def compile_graph(
    job: Job, choices: Choices, engine_for: Callable[[Draft], EngineArtifact] = Draft.build
) -> Artifact:
    """`engine_for` may do more than build a draft: it may try the engine, and reject it."""
    if not job.options.refittable:
        return _compile(job, choices, engine_for)
    tape, numbers = Tape(job.graph), itertools.count()

    def noting_weights(draft: Draft) -> EngineArtifact:
        tape.deliver(next(numbers), dict(enumerate(draft.net.recorder.weights)))
        with unobserved():
            return engine_for(draft)

    with tape.recording():
        artifact = _compile(job, choices, noting_weights)
    constants = enumerate(artifact.program.attributes.values())
    tape.deliver(None, {i: x for i, x in constants if torch.is_tensor(x) and tape.sources(x)})
    variant = dataclasses.replace(artifact.variants[0], derivations=tape.finish())
    return dataclasses.replace(artifact, variants=(variant,))


def _compile(job: Job, choices: Choices, engine_for: Callable[[Draft], EngineArtifact]) -> Artifact:
    options, dump = job.options, Dump(job.options.debug_dir)
    graph = lower(job, choices)
    stages, reasons = partition(job, choices, graph)
    writer = ProgramWriter(graph, job.symbols, job.device)
    engines: list[EngineArtifact] = []
    summaries: list[EngineSummary] = []
    for number, stage in enumerate(stages):
        name = f"engine_{len(summaries)}" if stage.in_engine else "pytorch"
        dump.graph(f"{number}_{name}", stage)
        draft = engine = None
        if stage.in_engine:
            try:
                with dump.build_log(f"{number}_{name}"):
                    draft = Draft(job, choices, stage, name)
                    engine = None if options.dryrun else engine_for(draft)
            except TrtCompileError as error:
                raise StageFailure(stage, draft) from error
            size = len(engine.plan) if engine else None
            table, fixed = draft.spec.table, len(draft.spec.fixed)
            summaries.append(EngineSummary(name, len(stage.ops), size, table, num_fixed=fixed))
        if draft and engine:
            engines.append(engine)
            writer.run_in_engine(stage, draft.net.size_inputs)
        else:
            writer.run_in_torch(stage)
    program, state = writer.finish()
    fallbacks = _fallbacks(graph, reasons)
    report = Report(tuple(summaries), fallbacks, str(job.target), in_floats=in_floats(graph))
    dump.report(report)
    prepared = tuple(Shapes(i, tuple(job.symbols.shapes(point))) for i, point in job.fixed_points)
    profiles = tuple(range(len(job.table.names)))
    finishing = cuts(job), layouts(job)
    return Artifact(
        job.signature,
        job.table,
        (Variant(profiles, job.table, program, tuple(engines), prepared, *finishing),),
        dict(zip(program.state, state, strict=True)),
        job.device,
        job.target.library,
        options,
        choices,
        report,
    )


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
