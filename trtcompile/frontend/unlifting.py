"""Makes of an `ExportedProgram` one functional graph that holds its own weights and buffers."""

import copy
import operator
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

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
    is_quantized_wrapper,
    is_vmap_step,
    pytree,
    rnns_as_loops,
    schema,
    with_constants_as_buffers,
    with_graph,
    without_effect_tokens,
)


def functional_graph(program: ExportedProgram, retrace: bool) -> fx.Graph:
    """The program's graph, whose only mutations are write-backs at its end.

    Its placeholders are the tensors and dynamic ints among the inputs. Simple mutations are removed
    directly. For others, and with `retrace`, torch traces the program a second time.
    """
    retrace = retrace or any(map(is_vmap_step, program.graph.nodes))
    # The second trace also replaces torchao's tensor subclasses by the tensors that they hold.
    retrace = retrace or any(map(is_quantized_wrapper, program.state_dict.values()))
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


def _with_attributes(program: ExportedProgram) -> tuple[fx.Graph, dict[str, Any]]:
    """The graph of `program.module()`, which takes time quadratic in the layers, and its state."""
    graph, signature = fx.Graph(), program.graph_signature
    copies: dict[fx.Node, Any] = {}
    attributes, inputs = {}, {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            copies[node] = inputs[node.name] = graph.node_copy(node)
        else:
            copies[node] = attributes[spec.target] = graph.create_node("get_attr", str(spec.target))
            copies[node].meta.update(node.meta)
    results = pytree.tree_leaves(graph.graph_copy(program.graph, copies))
    returned, written = [], {}
    for result, output in zip(results, signature.output_specs, strict=True):
        if output.kind.name.endswith("_MUTATION"):
            owner = attributes.get(output.target) or inputs[output.target]
            written[result] = graph.call_function(kinds.aten.copy_.default, (owner, result))
        else:
            returned.append(result)
    graph.output([written.get(result, result) for result in returned])
    return graph, {**program.constants, **program.state_dict}


def _unlift(program: ExportedProgram) -> fx.Graph:
    graph, held = _with_attributes(without_effect_tokens(program))
    for node, value in zip(graph.find_nodes(op="placeholder"), user_inputs(program), strict=True):
        if not isinstance(value, torch.Tensor | torch.SymInt):
            editing.substitute(node, value)
            graph.erase_node(node)
    mode = detect_fake_mode([n.meta.get("val") for n in program.graph.nodes])
    for node in graph.find_nodes(op="get_attr"):
        name = str(node.target)
        value = held[name] if name in held else operator.attrgetter(name)(program.graph_module)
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
