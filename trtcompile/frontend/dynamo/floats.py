"""Removes the `.item()` through which Dynamo reads a Python float that may vary."""

import operator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from trtcompile.graph import editing

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_COMPUTED_IN_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16)


def absorb_float(placeholder: fx.Node, may_vary: bool) -> None:
    """Makes the graph take the float as a float32 tensor, or else fixes its value with a guard."""
    graph = placeholder.graph
    for item in list(placeholder.users):
        if item.target != "item":
            continue
        if may_vary and all(_is_arithmetic(user, item) for user in item.users):
            for user in list(item.users):
                # Like eager, keep the scalar's precision and round the result alone.
                with graph.inserting_before(user):
                    operands = [
                        placeholder if x is item else graph.call_method("float", (x,))
                        for x in user.args
                    ]
                    result = graph.call_function(user.target, tuple(operands))  # type: ignore[arg-type]
                user.op, user.target = "call_method", "to"
                user.args = result, user.meta["example_value"].dtype
        else:
            editing.substitute(item, guard_scalar(item.meta["example_value"]))
        graph.erase_node(item)


def _is_arithmetic(node: fx.Node, item: fx.Node) -> bool:
    others = [x.meta.get("example_value") for x in node.all_input_nodes if x is not item]
    return (
        node.target in _ARITHMETIC
        and len(others) == 1
        and getattr(others[0], "dtype", None) in _COMPUTED_IN_FLOAT32
    )
