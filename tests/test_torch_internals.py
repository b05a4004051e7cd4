"""Torch still follows each convention on which trtcompile relies, and has each private name."""

import concurrent.futures

import pytest
import sympy
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _python_dispatch

from trtcompile import torch_internals
from trtcompile.torch_internals import DynamoCall


@pytest.fixture
def graphs():
    """A backend that keeps, for each graph, what Dynamo knew of its inputs."""
    torch.compiler.reset()

    def backend(module, _):
        inputs = module.graph.find_nodes(op="placeholder")
        backend.sources.append([node.meta["grapharg"].source for node in inputs])
        return lambda *args: backend.calls.append(DynamoCall.current()) or module(*args)

    backend.sources, backend.calls = [], []
    yield backend
    torch.compiler.reset()


def test_every_lazy_name_exists():
    for name, home in torch_internals._LAZY.items():
        if torch.version.cuda or not home.startswith("torch._C:"):
            assert getattr(torch_internals, name) is not None


@pytest.mark.parametrize("kind", ["function", "module", "module in place"])
def test_the_call_in_progress_is_found_with_its_context(graphs, kind):
    class Model(nn.Module):
        def forward(self, x, *, shift):
            return x + shift

    original = (lambda x, *, shift: x + shift) if kind == "function" else Model()
    if kind == "module in place":
        (fast := original).compile(backend=graphs)
    else:
        fast = torch.compile(original, backend=graphs)
    fast(x := torch.ones(2), shift=3)
    (call,) = graphs.calls
    assert call.callee is original and call.args[0] is x and call.kwargs == {"shift": 3}
    assert list(torch_internals.dynamo_contexts(fast, "backend")) == [(call.context, None)]
    assert not list(torch_internals.dynamo_contexts(fast, "another"))
    assert DynamoCall.current() is None


def test_the_options_of_torch_compile_are_found():
    fast = torch.compile(torch.relu, backend="trtcompile", options={"cache": False})
    ((_, options),) = torch_internals.dynamo_contexts(fast, "trtcompile")
    assert options == {"cache": False}


def test_a_buffer_is_told_from_other_inputs(graphs):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.held, self.plain = nn.Buffer(torch.ones(2)), torch.ones(2)

        def forward(self, x):
            return x * self.held + self.plain

    torch.compile(Model(), backend=graphs)(torch.ones(2))
    (buffer,) = filter(torch_internals.is_buffer_source, graphs.sources[0])
    assert len(graphs.sources[0]) == 3 and "held" in buffer.name


def test_the_maximum_of_mark_dynamic_is_read():
    torch._dynamo.mark_dynamic(x := torch.ones(4, 4), 1, min=2, max=9)
    assert [torch_internals.marked_maximum(x, axis) for axis in (0, 1)] == [None, 9]


def test_an_assignment_to_a_buffer_is_told_from_a_copy_into_it():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.assigned, self.copied = nn.Buffer(torch.ones(2)), nn.Buffer(torch.ones(2))

        def forward(self, x):
            self.copied.copy_(x)
            self.assigned = self.assigned + x
            return x + 1

    graph = torch.export.export(Model(), (torch.ones(2),)).module(check_guards=False).graph
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    found = {node.args[0].target: torch_internals.is_buffer_assignment(node) for node in writes}
    assert found == {"copied": False, "assigned": True}


class Branch(nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] != 6 else x


def exported_branch():
    return torch.export.export(Branch(), (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},))


def test_a_loaded_program_keeps_its_guards(tmp_path):
    torch.export.save(exported_branch(), tmp_path / "model.pt2")
    guards = torch_internals.saved_guards(torch.export.load(tmp_path / "model.pt2"))
    holds = [all(eval(code, {"L": {"x": torch.ones(n)}}) for code in guards) for n in (5, 6)]
    assert holds == [True, False]


def test_questions_about_sizes_are_answered_and_add_no_guard():
    (size,) = exported_branch().graph.find_nodes(op="placeholder")[0].meta["val"].shape
    env, asked = size.node.shape_env, []
    before = len(env.guards), len(env.deferred_runtime_asserts)
    with torch_internals.answering_guards(env, lambda q: asked.append(q) or sympy.true):
        assert size > 100  # it was traced at 4
        torch._check(size % 4 == 0)
    assert len(asked) == 2 and (len(env.guards), len(env.deferred_runtime_asserts)) == before
    assert not size > 200


def test_export_is_hidden_from_other_threads():
    def look():
        return get_proxy_mode(), max(torch.arange(3)).item(), type(linear(torch.ones(2)))

    class Model(nn.Module):
        def forward(self, x):
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(look).result())
            return max(x, x * 2)  # only export's `max` takes these

    linear, seen = nn.Linear(2, 2), []
    with torch_internals.tracing_alone():
        torch.export.export(Model(), (torch.ones(2),))
    assert seen == [(None, 2, torch.Tensor)]


def test_dynamo_compiles_again_after_modes_overlapped_in_two_threads(graphs):
    first, second = (torch_internals.TorchDispatchMode() for _ in range(2))
    with concurrent.futures.ThreadPoolExecutor(1) as pool, torch_internals.resetting_mode_flags():
        with first:
            pool.submit(second.__enter__).result()
        pool.submit(second.__exit__, None, None, None).result()
        assert _python_dispatch.is_in_torch_dispatch_mode()
    assert not _python_dispatch.is_in_torch_dispatch_mode()
    assert not _python_dispatch.is_in_torch_dispatch_mode(include_infra_modes=False)
    assert not _python_dispatch.is_in_any_mode_without_ignore_compile_internals()
    torch.compile(lambda x: x + 1, backend=graphs)(torch.ones(2))
    assert graphs.calls
