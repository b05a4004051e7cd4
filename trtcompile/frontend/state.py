"""Makes sure that a model's changing buffers can be kept as separate tensors of fixed shape."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn

from trtcompile.artifact.overlap import overlap
from trtcompile.errors import TrtCompileError
from trtcompile.graph import aliasing, editing, facts, kinds
from trtcompile.graph.kinds import aten
from trtcompile.profiles.symbols import is_alike, to_sympy
from trtcompile.torch_internals import is_buffer_assignment, own_buffers, pytree, storage_id


@contextmanager
def tracing_inner_assignments(model: nn.Module) -> Iterator[None]:
    """Ends each call with a write for every `self.buffer = new` in a submodule.

    Export does so only for the root's buffers, and drops the other assignments.
    """
    held: list[tuple[dict[str, Any], str, torch.Tensor]] = []
    owners = list(map(own_buffers, model.modules()))

    def note(*_: Any) -> None:
        held[:] = [(owner, k, x) for owner in owners for k, x in owner.items() if x is not None]

    def write(module: nn.Module, args: Any, outputs: Any) -> Any:
        for owner, name, old in held:
            if is_same_view(owner.get(name), old):  # as after `self.table = self.table.to(x)`
                owner[name] = old
        # A buffer that gets another shape is a table that the model rebuilds when it needs to.
        assigned = [
            (old, new.clone())
            for owner, name, old in held
            if owner is not owners[0] and (new := owner.get(name)) is not None and new is not old
            if is_alike(new, old)
        ]
        if not assigned:
            return None
        stale = {storage_id(old) for old, _ in assigned}
        outputs = pytree.tree_map_only(
            torch.Tensor, lambda x: x.clone() if storage_id(x) in stale else x, outputs
        )
        for old, new in assigned:
            old.copy_(new)
        return outputs

    with model.register_forward_pre_hook(note, prepend=True), model.register_forward_hook(write):
        yield


def is_same_view(new: Any, old: torch.Tensor) -> bool:
    def place(x: torch.Tensor) -> list[Any]:
        return [storage_id(x), *map(to_sympy, (x.storage_offset(), *x.stride()))]

    is_dense = torch.is_tensor(new) and new.layout is old.layout is torch.strided
    return is_dense and new is not old and is_alike(new, old) and place(new) == place(old)


def separate_assignments(graph: fx.Graph) -> None:
    """Export turns `self.buffer = new` into a write, which must not reach the old tensor."""
    assignments = _assignments(graph)
    for node in assignments:
        old, new = (f"{x.dtype} {tuple(x.shape)}" for x in facts.traced(node.args[:2]))
        if old != new and (owner := node.all_input_nodes[0]).op == "get_attr":
            raise TrtCompileError(
                f"The model replaces its buffer {owner.target!r}, {old}, by {new}. A buffer must "
                "keep its type and shape: allocate it whole, or pass it in and return it."
            )
    for reader, source in stale_reads(graph):
        owner = list(aliasing.view_chain(source))[-1]
        first = next(node for node in assignments if node.args[0] is owner)
        reader.replace_input_with(source, editing.insert_call(first, aten.clone.default, source))


def stale_reads(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    """Each use of a buffer's old tensor that comes after its assignment: reader and value."""
    assigned: set[fx.Node] = set()
    reads = []
    for node in (*_assignments(graph), graph.output_node()):
        # The first operand of an assignment is the buffer that it writes to.
        sources = node.all_input_nodes if node.op == "output" else node.all_input_nodes[1:]
        for source in sources if assigned else ():
            chain = list(aliasing.view_chain(source))
            if chain[-1] in assigned and not any(map(kinds.mutates, chain)):
                reads.append((node, source))
        assigned.update(node.all_input_nodes[:1])
    return reads


def check_unshared(graph: fx.Graph) -> None:
    held = [
        (node, value)
        for node in graph.find_nodes(op="get_attr")
        if isinstance(value := facts.attribute(node), torch.Tensor)
    ]
    written = [(node, value) for node, value in held if facts.is_state(node)]
    for (node, a), (other, b) in itertools.product(written, held):
        if node is not other and b.layout is torch.strided and overlap(a, b):
            raise TrtCompileError(
                f"The model writes to {node.target!r}, which shares memory with {other.target!r}. "
                "Keep one tensor, and take the other as a view of it in forward."
            )


def _assignments(graph: fx.Graph) -> list[fx.Node]:
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return list(filter(is_buffer_assignment, writes))
