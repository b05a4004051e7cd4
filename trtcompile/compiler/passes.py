"""The order of the lowering passes, and which of them the options and choices ask for."""

import copy

import torch
from torch import fx

from trtcompile.artifact.choices import Choices
from trtcompile.compiler.job import Job
from trtcompile.graph import facts
from trtcompile.lowering.folding import fold_constants
from trtcompile.lowering.index_checks import add_index_checks
from trtcompile.lowering.kv_cache import update_caches_in_place
from trtcompile.lowering.precision import mix_precision, quantize_weights
from trtcompile.lowering.projections import join_projections
from trtcompile.lowering.rewrites import rewrite
from trtcompile.lowering.sizes import inline_sizes
from trtcompile.partition.support import is_listed
from trtcompile.target.quirks import Quirk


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
    unchecked = add_index_checks(graph, job.symbols) if options.check_indices else set()
    update_caches_in_place(graph, lambda node: keep(node) or node in unchecked)
    return graph
