"""Makes of an `ExportedProgram` one functional graph that holds its own weights and buffers."""

import copy
import operator
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trtcompile.errors import TrtCompileError
from trtcompile.frontend import state
from trtcompile.frontend.exported import user_inputs
from trtcompile.graph import aliasing, editing, facts, kinds
from trtcompile.graph.kinds import is_write_back
from trtcompile.lowering.functional import make_functional
from trtcompile.torch_internals import (
    RNNS,
    composite_kernel,
    detect_fake_mode,
    is_composite,
    is_vmap_step,
    pytree,
    rnns_as_loops,
    schema,
    with_constants_as_buffers,
    with_graph,
)


def functional_graph(program: ExportedProgram, retrace: bool) -> fx.Graph:
    """The program's graph, whose only mutations are write-backs at its end.

    Its placeholders are the tensors and dynamic ints among the inputs. Simple mutations are removed
    directly. For others, and with `retrace`, torch traces the program a second time.
    """
    retrace = retrace or any(map(is_vmap_step, program.graph.nodes))
    if retrace or not make_functional(graph := _unlift(program)):
        make_functional(graph := _unlift(_functionalized(program)))
    for node in facts.calls(graph):
        if is_write_back(node) and facts.constant(written := node.all_input_nodes[0]) is not None:
            facts.buffer[written] = facts.constant.pop(written)
    editing.remove_dead(graph)
    state.check_unshared(graph)
    return graph


def _functionalized(program: ExportedProgram) -> ExportedProgram:
    if stale := state.stale_reads(program.graph):
        raise TrtCompileError(
            f"The model assigns a new tensor to a buffer and keeps using the old one, "
            f"{stale[0][1].name!r}. Clone the old value before the assignment."
        )
    # Torch would take for a copy any view whose schema does not say so, as einsum's "ii->i".
    unmarked: Any = {
        op: composite_kernel(op)
        for node in facts.calls(program.graph)
        if kinds.is_core(node) and is_composite(op := node.target)
        if not any(result.alias_info for result in schema(op).returns) and aliasing.viewed(node)
    }
    if unmarked.pop(kinds.aten.dropout.default, None):
        program = _without_idle_dropout(program)
    has_rnn = any(node.target in RNNS for node in program.graph.nodes)
    try:
        with rnns_as_loops() if has_rnn else nullcontext(), warnings.catch_warnings():
            # Torch 2.11 warns of its own use of LeafSpec.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            return with_constants_as_buffers(program).run_decompositions(unmarked)
    except Exception as error:
        raise TrtCompileError(
            "torch.export could not remove the model's in-place ops. Check that no buffer that it "
            f"writes to shares memory with another.\n{type(error).__name__}: {error}"
        ) from error


def _without_idle_dropout(program: ExportedProgram) -> ExportedProgram:
    """Torch 2.11 turns a dropout that is off into a copy, where eager returns its input."""
    graph = copy.deepcopy(program.graph)
    for node in graph.find_nodes(op="call_function", target=kinds.aten.dropout.default):
        if source := aliasing.viewed(node):
            node.target, node.args, node.kwargs = kinds.aten.alias.default, (source,), {}
    return with_graph(program, graph)


def _unlift(program: ExportedProgram) -> fx.Graph:
    module = program.module(check_guards=False)
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    results = pytree.tree_leaves(graph.graph_copy(module.graph, copies))
    graph.output(results)
    for node, value in zip(graph.find_nodes(op="placeholder"), user_inputs(program), strict=True):
        if not isinstance(value, torch.Tensor | torch.SymInt):
            editing.substitute(node, value)
            graph.erase_node(node)
    mode = detect_fake_mode([n.meta.get("val") for n in program.graph.nodes])
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(str(node.target))(module)
        if isinstance(value, torch.Tensor):
            facts.constant[node] = value.detach()
            node.meta["val"] = mode.from_tensor(value.detach(), static_shapes=True)  # type: ignore[union-attr]
        else:
            facts.subgraph[node] = value
    for node in graph.find_nodes(op="call_function", target=kinds.aten.copy_.default):
        node.meta.setdefault("val", node.all_input_nodes[0].meta["val"])
    for node in facts.calls(graph):  # move_to_device_pass leaves devices as strings
        if isinstance(device := facts.arguments(node).get("device"), str):
            if "device" in node.kwargs:
                node.update_kwarg("device", torch.device(device))
            else:
                node.update_arg(list(facts.arguments(node)).index("device"), torch.device(device))
    state.separate_assignments(graph)
    return graph
