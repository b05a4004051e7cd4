"""Sorts operators into kinds, by their identity, schema and tags."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from trtcompile.graph import facts
from trtcompile.torch_internals import OpOverload, schema

aten = torch.ops.aten

Predicate = Callable[[fx.Node], bool]


def packets(names: str | Iterable[str]) -> frozenset[Any]:
    """The aten operators of these names, less those that this version of torch lacks."""
    names = names.split() if isinstance(names, str) else names
    return frozenset(getattr(aten, name) for name in names if hasattr(aten, name))


CONVOLUTIONS = packets(
    "convolution _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d cudnn_convolution cudnn_convolution_transpose"
)
ATTENTIONS = packets(
    "scaled_dot_product_attention _scaled_dot_product_attention_math "
    "_scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_fused_attention_overrideable"
)
RECURRENT = packets("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
EMBEDDING_BAGS = packets("embedding_bag _embedding_bag _embedding_bag_forward_only")
MATMULS = (
    ATTENTIONS
    | RECURRENT
    | packets(
        "linear bilinear matmul mm bmm addmm addbmm baddbmm einsum _addmm_activation "
        "_native_multi_head_attention _transformer_encoder_layer_fwd"
    )
)
#: Many of these read a status back from the GPU.
LINEAR_ALGEBRA = packets(
    f"{prefix}linalg_{name}" for name in dir(torch.linalg) for prefix in ("", "_")
) | packets("_linalg_solve_ex cholesky cholesky_inverse cholesky_solve inverse pinverse svd")


def packet(op: Any) -> Any:
    """The operator that an overload belongs to, as `aten.add` for `aten.add.Tensor`."""
    return getattr(op, "overloadpacket", None)


def is_core(node: fx.Node) -> bool:
    """Whether this is one of torch's own operators, whose schema and tags can be trusted."""
    return isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims")


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def involves(node: fx.Node, test: Predicate) -> bool:
    """Whether the test holds for the node or for one of its operands."""
    return any(map(test, (node, *node.all_input_nodes)))


def is_write_back(node: fx.Node) -> bool:
    """Whether this copies a new value into an input or a buffer."""
    return node.target is aten.copy_.default and node.all_input_nodes[0].op != "call_function"


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    named = facts.arguments(node)
    dropout = [named[key] for key in ("train", "training", "dropout_p", "dropout") if key in named]
    return all(switch is None or switch for switch in dropout)


def has_effects(node: fx.Node) -> bool:
    """Whether a call has side effects, so that it must be kept, and stay in order with others."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if is_core(node) or getattr(node.target, "namespace", None) == "trtcompile":
        return mutates(node) or is_random(node) or not schema(node.target).returns
    return getattr(node.target, "__module__", "") not in ("_operator", "math", "builtins", "torch")


def index_lists(op: Any) -> list[int]:
    """The positions of the parameters that take the indices of `x[i, :, j]`."""
    wanted = torch.ListType(torch.OptionalType.ofTensor())
    return [i for i, parameter in enumerate(schema(op).arguments) if parameter.type == wanted]
