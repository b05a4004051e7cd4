"""The ways to run a model that the benchmark compares. Each prepares a function to be timed."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

import trtcompile
from rig.measures import median_us, timed
from rig.processes import alone, clock, note
from rig.workloads import Call, Workload
from trtcompile.target.library import trt

Runner = Callable[..., torch.Tensor]

QUANTIZED = {
    "int4": {"weight_dtype": torch.int4},
    "fp8": {"weight_dtype": torch.float8_e4m3fn},
    "fp8-activations": {"activation_dtype": torch.float8_e4m3fn},
    "int8": {"weight_dtype": torch.int8},
}


@dataclasses.dataclass
class Job:
    workload: Workload
    model: nn.Module
    calls: list[Call]
    tuning_budget: float

    def export(self) -> torch.export.ExportedProgram:
        longest = max((profile["max_shape"][1] for profile in self.workload.profiles), default=0)
        dynamic = ({1: torch.export.Dim("length", min=2, max=longest)},) if longest else None
        return torch.export.export(self.model, self.calls[0], dynamic_shapes=dynamic)


def ours(job: Job, one_profile: bool = False, **options: Any) -> Runner:
    if options.get("activation_dtype"):
        options["calibration_calls"] = job.calls
    if job.workload.is_large:  # checks would take minutes, and the benchmark has one of its own
        options["verify"] = False
    inputs = job.workload.inputs(job.calls[0])
    if one_profile:
        union = job.workload.profiles[1] | {"min_shape": job.workload.profiles[0]["min_shape"]}
        inputs[0] = trtcompile.Input(**union, dtype=inputs[0].dtype)
    source = (job.model, inputs) if job.workload.profiles else (job.export(),)
    fast, seconds = timed(trtcompile.compile, *source, cache=job.workload.is_tuned, **options)
    report = fast.report
    note(
        build_s=seconds,
        plan_bytes=sum(engine.plan_bytes for engine in report.engines),
        weight_bytes=sum(weight.nbytes for weight in job.model.parameters()),
        in_pytorch=len(report.fallbacks),
        repairs=list(map(str, report.repairs)),
        tuning=json.loads(report.to_json())["tuning"],
    )
    return fast


def tuning_workers(workload: Workload) -> int:
    """Several peers tune at once, so each gets only this many of the cores."""
    return 1 if workload.is_large else 3


def tuned(job: Job, **options: Any) -> Runner:
    """The tuner takes timings of its own, for which it must be alone too."""
    from trtcompile.trials.tuning import bench, search

    timer = bench.median_microseconds

    def timed_alone(run: Callable[[], Any], *rest: Any) -> float:
        run()  # loads the engines, or has Inductor compile
        with alone():
            return timer(run, *rest)

    with (
        mock.patch.object(bench, "median_microseconds", timed_alone),
        mock.patch.object(search, "affordable_workers", lambda *_: tuning_workers(job.workload)),
    ):
        return ours(job, tune=True, tuning_budget=job.tuning_budget, **options)


def our_backend(job: Job) -> Runner:
    options = {"cache": False, "require_full_compilation": True}
    return torch.compile(job.model, backend="trtcompile", options=options)


def dynamo_alone(job: Job) -> Runner:
    """Dynamo's guards and argument passing around a graph that does no work."""
    outputs = (job.model(*job.calls[0]),)
    return torch.compile(job.model, backend=lambda graph, examples: lambda *args: outputs)


def _to_channels_last(job: Job) -> None:
    if job.calls[0][0].ndim == 4:
        job.model.to(memory_format=torch.channels_last)
        job.calls[0] = (job.calls[0][0].contiguous(memory_format=torch.channels_last),)


def inductor(job: Job) -> Runner:
    _to_channels_last(job)
    return torch.compile(job.model, mode="reduce-overhead", dynamic=False)


def inductor_best(job: Job) -> Runner:
    """`inductor_graph` with frozen weights, or for a language model, with tuned reductions."""
    from torch._inductor import config

    _to_channels_last(job)
    if isinstance(job.model, trtcompile.StaticCacheLM):
        config.coordinate_descent_tuning = len(job.calls[0][0]) == 1
    else:
        config.freezing = True
    return inductor_graph(job)


def inductor_graph(job: Job) -> Runner:
    """Inductor's kernels alone: replayed over fixed buffers, with no guards and no copies."""
    compiled = torch.compile(job.model, dynamic=False, fullgraph=True)
    return replayed(job, lambda call: functools.partial(compiled, *call))


def torch_tensorrt(job: Job) -> Runner:
    import torch_tensorrt as peer

    program, (first, *_) = job.export(), job.calls
    profiles = list(job.workload.profiles)
    inputs = [peer.Input(profiles=profiles, dtype=first[0].dtype)] if profiles else list(first)
    compiled, seconds = timed(peer.dynamo.compile, program, arg_inputs=inputs, min_block_size=1)
    runtime = "cpp" if peer.ENABLED_FEATURES.torch_tensorrt_runtime else "python"
    note(build_s=seconds, runtime=runtime, version=peer.__version__)

    @contextlib.contextmanager
    def steady(call: Call) -> Iterator[Runner]:
        """Entering a pin takes time, which a server that stays on one profile does not pay."""
        with contextlib.ExitStack() as stack:
            if profiles:
                index = _first_fit(profiles, call)
                stack.enter_context(peer.runtime.optimization_profile(compiled, index))
            yield compiled

    def run(*call: torch.Tensor) -> torch.Tensor:
        with steady(call) as pinned:
            return pinned(*call)

    def total_us(graphs: bool) -> float:
        peer.runtime.set_cudagraphs_mode(graphs)
        total = 0.0
        for call in job.calls:
            with steady(call) as pinned:
                total += median_us(functools.partial(pinned, *call))
        return total

    run.steady = steady
    run.choose = lambda: peer.runtime.set_cudagraphs_mode(min((False, True), key=total_us))
    return run


def torch_tensorrt_fixed(job: Job) -> Runner:
    """Compiled for the one shape, as Inductor is."""
    job.workload = dataclasses.replace(job.workload, profiles=())
    return torch_tensorrt(job)


def bare(job: Job) -> Runner:
    """ONNX, TensorRT's parser and a replayed graph: no checks, no copies, no fresh outputs."""
    onnx = torch.onnx.export(job.export(), job.calls[0], verbose=False).model_proto
    serialized, logger = onnx.SerializeToString(), trt.Logger(trt.Logger.ERROR)
    start = clock()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse(serialized):
        raise RuntimeError(parser.get_error(0))
    source, target = network.get_input(0).name, network.get_output(0).name
    for shapes in job.workload.profiles:
        profile = builder.create_optimization_profile()
        profile.set_shape(source, *shapes.values())
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    note(build_s=clock() - start)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    settings = engine.create_runtime_config()
    if strategies := getattr(trt, "DynamicShapesKernelSpecializationStrategy", None):
        settings.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER

    def bind(call: Call) -> Callable[[], torch.Tensor]:
        context = engine.create_execution_context(settings)
        stream = torch.cuda.current_stream().cuda_stream
        context.set_optimization_profile_async(_first_fit(job.workload.profiles, call), stream)
        context.set_input_shape(source, call[0].shape)
        output = torch.empty(*context.get_tensor_shape(target), dtype=torch.float16, device="cuda")
        context.set_tensor_address(source, call[0].data_ptr())
        context.set_tensor_address(target, output.data_ptr())

        def enqueue(owners: object = (logger, runtime, engine, settings)) -> torch.Tensor:
            if not context.execute_async_v3(stream):
                raise RuntimeError("TensorRT could not enqueue")
            return output

        return enqueue

    return replayed(job, bind)


def replayed(job: Job, bind: Callable[[Call], Callable[[], torch.Tensor]]) -> Runner:
    """Captures a CUDA graph for each of the job's calls."""
    graphs = {}
    for call in job.calls:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            work = bind(call)
            work(), work()
        with torch.cuda.graph(graph, stream=stream):
            graphs[id(call[0])] = graph, work(), work

    def run(first: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        graph, output, _ = graphs[id(first)]
        graph.replay()
        return output

    return run


def _first_fit(profiles: Any, call: Call) -> int:
    spans = (range(p["min_shape"][1], p["max_shape"][1] + 1) for p in profiles)
    return next((index for index, span in enumerate(spans) if call[0].shape[1] in span), 0)


PEERS: dict[str, Callable[[Job], Runner]] = {
    "eager": lambda job: job.model,
    "inductor": inductor,
    "inductor-graph": inductor_graph,
    "inductor-best": inductor_best,
    "torch-tensorrt": torch_tensorrt,
    "torch-tensorrt-fixed": torch_tensorrt_fixed,
    "bare": bare,
    "trtcompile": ours,
    "trtcompile-tuned": tuned,
    "trtcompile-tuned-tensorrt": functools.partial(tuned, require_full_compilation=True),
    "trtcompile-python": functools.partial(ours, runtime="python"),
    "trtcompile-one-profile": functools.partial(ours, one_profile=True),
    "trtcompile-backend": our_backend,
    "dynamo-alone": dynamo_alone,
    **{
        f"trtcompile-{name}": functools.partial(ours, verify=False, **options)
        for name, options in {"unchecked": {}, **QUANTIZED}.items()
    },
}
