"""The order of the lowering passes, and which of them the options and choices ask for."""

import copy
import functools

import torch
from torch import fx

from trtcompile.artifact.choices import Choices
from trtcompile.compiler.job import Job
from trtcompile.graph import facts
from trtcompile.lowering.bags import spell_out_bags
from trtcompile.lowering.complex_numbers import split_complex
from trtcompile.lowering.conditionals import inline_conditionals
from trtcompile.lowering.data_dependence import resolve_data_dependence
from trtcompile.lowering.experts import ungroup_products
from trtcompile.lowering.float64 import truncate_doubles
from trtcompile.lowering.folding import fold_constants
from trtcompile.lowering.fused_attention import spell_out_attention
from trtcompile.lowering.index_checks import add_index_checks
from trtcompile.lowering.kv_cache import rotate_masks_instead, update_caches_in_place
from trtcompile.lowering.precision import mix_precision
from trtcompile.lowering.projections import join_projections
from trtcompile.lowering.quantization.checkpoints import keep_quantized
from trtcompile.lowering.quantization.rounding import quantize_inputs, quantize_weights
from trtcompile.lowering.quantization.sharing import join_low_bit_projections, share_matrices
from trtcompile.lowering.quantization.sites import note_refittable_int8, stored_types
from trtcompile.lowering.rewrites import rewrite
from trtcompile.lowering.sizes import inline_sizes
from trtcompile.network.network import Network
from trtcompile.partition.split import Stage
from trtcompile.partition.support import Support, is_listed
from trtcompile.target.quirks import Quirk
from trtcompile.target.target import INT4


def lower(job: Job, choices: Choices) -> fx.Graph:
    graph, options, target = copy.deepcopy(job.graph), job.options, job.target

    keep = functools.partial(_must_stay, job)
    _simplify(graph, job, choices)
    rewrite(graph, keep)
    rotate_masks_instead(graph, keep)
    if options.weight_dtype:
        quantize_weights(graph, options, keep)
    if options.activation_dtype:
        quantize_inputs(graph, options)
    target.check_types(stored_types(graph), job.device, "The model has weights in")
    if options.refittable and target.has(Quirk.REFITTABLE_BYTES):
        note_refittable_int8(graph)
    share_matrices(graph)
    if choices.takes("projections", "joined", target.has(Quirk.WEIGHTS_PER_PROFILE)):
        float32_bias = choices.takes("linear.bias", "float32", target.has(Quirk.UNFUSED_HALF_BIAS))
        join_projections(graph, keep, float32_bias)
        join_low_bit_projections(graph)
    if options.precision not in (None, torch.float32):
        mix_precision(graph, options.precision, keep)
    unchecked = add_index_checks(graph, job.symbols) if options.check_indices else set()
    update_caches_in_place(graph, lambda node: keep(node) or node in unchecked)
    return graph


def _must_stay(job: Job, node: fx.Node) -> bool:
    """Whether lowering must leave the node as it is, for PyTorch to run."""
    return bool(facts.unknown_shape(node)) or is_listed(node, job.options.torch_executed_ops)


def _simplify(graph: fx.Graph, job: Job, choices: Choices) -> None:
    """Restates what TensorRT lacks in what it has. One pass may bare work for another."""
    symbols, options, keep = job.symbols, job.options, functools.partial(_must_stay, job)

    def converts(branch: fx.Graph) -> bool:
        _simplify(branch, job, choices)
        new_network = functools.partial(Network, symbols, job.target, choices)
        support = Support(new_network, symbols, job.device, options.torch_executed_ops)
        ops = Stage(facts.calls(branch), in_engine=True).ops
        return all(facts.at_boundary(node) or not support.examine(node) for node in ops)

    changed = True
    while changed:
        inline_sizes(graph, symbols)
        keep_quantized(graph, INT4 in job.target.weight_types(job.device), keep)
        fold_constants(graph, keep)
        changed = (
            resolve_data_dependence(graph, lambda node: is_listed(node, options.torch_executed_ops))
            or inline_conditionals(graph, symbols, keep, converts)
            or spell_out_attention(graph, keep)
            or spell_out_bags(graph, symbols, keep)
            or ungroup_products(graph, keep)
            or split_complex(graph, options.truncate_double, keep)
            or (options.truncate_double and truncate_doubles(graph, keep))
        )
