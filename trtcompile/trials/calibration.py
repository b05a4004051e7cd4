"""Measures the inputs of a graph's matmuls in example calls, for `activation_dtype`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.signature import Signature
from trtcompile.compiler.job import Job
from trtcompile.errors import TrtCompileError
from trtcompile.lowering.quantization.sites import input_peak, sites
from trtcompile.profiles.table import AUTO, ProfileTable, shapes_of
from trtcompile.torch_internals import FakeTensor, autocast_disabled, pytree
from trtcompile.trials.interpreter import call, run_graph


def flat_calls(
    calls: Any, declared: Sequence[Any], signature: Signature, table: ProfileTable, device: Any
) -> list[Sequence[Any]]:
    """The flat inputs of each call. Without any calls, the example tensors among the inputs."""
    if calls is None:
        if all(torch.is_tensor(x) and not isinstance(x, FakeTensor) for x in declared):
            return [[x.to(device) for x in declared]]
        calls = ()
    if isinstance(calls, torch.Tensor | Mapping):
        calls = [calls]
    found: list[Sequence[Any]] = []
    for given in calls:
        args = given if isinstance(given, tuple | list) else (given,)
        try:
            flat = signature.flatten(*(((), given) if isinstance(given, Mapping) else (args, {})))
            table.selector(device)(flat, AUTO)
        except TrtCompileError as error:
            raise type(error)(f"In calibration_calls[{len(found)}]: {error}") from None
        found.append(flat)
    if not found:
        raise TrtCompileError(
            "activation_dtype takes its scales from real inputs. Pass calibration_calls=[...], "
            "with a tuple of arguments or a dict of keywords for each call."
        )
    return found


def calibrate(job: Job, calls: Sequence[Sequence[Any]]) -> None:
    """Notes `input_peak` on the job's graph, from those calls that it serves."""
    matmuls = {site.node: site for site in sites(job.graph) if not site.is_lookup}

    def measuring(node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node in matmuls and (x := args[node.args.index(matmuls[node].x)]).numel():
            peak = x.abs().nan_to_num(0, 0).max().item()
            input_peak[node] = max(peak, input_peak(node) or 0)
        return call(node, args, kwargs)

    for inputs in calls:
        if any(job.table.accepts(shapes_of(inputs), i) for i in range(len(job.table.names))):
            copies = pytree.tree_map_only(torch.Tensor, torch.clone, list(inputs))
            with autocast_disabled():
                run_graph(job.graph, copies, job.symbols, {}, measuring)
