"""Where in the user's model a node comes from."""

import re
from pathlib import Path

import torch
from torch import fx

from trtcompile.graph import facts
from trtcompile.torch_internals import OpOverload

_TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"


def op_name(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


def module_path(node: fx.Node) -> str:
    """The name of the innermost module that made this call, as in `named_modules`."""
    stack = node.meta.get("nn_module_stack")
    return next(reversed(stack.values()))[0] if stack else ""


def source_line(node: fx.Node) -> str:
    """The innermost `file:line` outside torch that made this call."""
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)]
    return ":".join((outside or frames)[-1]) if frames else ""


def describe(node: fx.Node) -> str:
    return f"{op_name(node)} ({source_line(node)})" if source_line(node) else op_name(node)


def signature(node: fx.Node) -> str:
    """The operator with its operands' types and shapes, which a repeated layer shares."""
    return f"{op_name(node)}({', '.join(map(facts.types, node.all_input_nodes))})"


def locate(node: fx.Node) -> str:
    """The node's name and module, and then `describe`."""
    module = f" in module {path!r}" if (path := module_path(node)) else ""
    return f"{node.name!r}{module}, {describe(node)}"
