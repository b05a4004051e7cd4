"""A compiled module inside `torch.export` and `torch.compile(fullgraph=True)`."""

import collections
import copy
import gc
import io

import pytest
import torch
from harness import DEVICE, assert_close, compile_model, ranged, stand_in
from torch import nn
from torch.export import Dim, export

import trtcompile
from trtcompile.runtime import saving

ROWS = ranged(((1, 4, 8), 4), ((6, 8, 16), 4))
Pair = collections.namedtuple("Pair", "wide first")


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, *, scale=2.0):
        y = self.linear(x).repeat(2, 1)[1:] * scale
        return {"pair": Pair(y, y[0]), "count": x.shape[0] * 3, "none": None}


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        out = self.inner(x.sin())
        assert out["none"] is None
        return out["pair"].wide.flatten() + out["count"], out["pair"].first


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))

    def forward(self, x, seen):
        self.total.add_(x.sum(0))
        seen.mul_(2)
        return x + self.total


def rows(count):
    return torch.randn(count, 4, device=DEVICE)


@pytest.fixture(scope="module")
def models():
    inner = Inner().requires_grad_(False)
    return Outer(compile_model(inner, [ROWS])), Outer(inner)


def exported(model, strict):
    return export(model, (rows(4),), dynamic_shapes=({0: Dim("rows", max=16)},), strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_export(models, strict):
    fast, eager = models
    program = exported(fast, strict).run_decompositions({})
    assert "trtcompile.call" in str(program.graph) and "linear" not in str(program.graph)
    for x in map(rows, (1, 5, 16)):
        assert_close(program.module()(x), eager(x))


def test_an_exported_program_carries_the_model(models, monkeypatch):
    fast, eager = copy.deepcopy(models[0]), models[1]
    torch.export.save(exported(fast, strict=False), file := io.BytesIO())
    del fast
    gc.collect()
    loaded, load = [], saving.load

    def load_with_network(*args, **kwargs):
        loaded.append(module := load(*args, **kwargs))
        if DEVICE.type == "cpu":
            stand_in(module.engines[0], models[0].inner.engines[0].artifact.evaluate)
        return module

    monkeypatch.setattr(saving, "load", load_with_network)
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    for x in map(rows, (3, 9)):
        assert_close(module(x), eager(x))
    (inner,) = loaded
    assert inner.serving_stats()["calls"] == 2
    assert_close(exported(Outer(inner), strict=False).module()(x), eager(x))


def test_fullgraph_follows_pins_without_tracing_again(models):
    fast, eager = models
    outer = torch.compile(fast, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(outer(x := rows(7)), eager(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        for profile in (1, 0):
            with trtcompile.optimization_profile(fast, profile):
                assert_close(outer(x := rows(6)), eager(x))
            assert fast.inner.engines[0].active_profile_index == profile
        with pytest.raises(trtcompile.ProfileError, match="fits no profile"):
            outer(rows(17))


def test_writes_to_buffers_and_inputs_are_part_of_the_graph():
    fast, eager = compile_model(Counting(), [rows(2), rows(1)]), Counting().to(DEVICE)
    programs = [export(fast, (rows(2), rows(1)), strict=x) for x in (False, True)]
    functional = [program.run_decompositions({}) for program in programs]
    for program in functional:
        assert [*program.graph_signature.buffers_to_mutate.values()] == ["total"]
    whole = torch.compile(fast, backend="aot_eager", fullgraph=True)
    for module in (whole, *(program.module() for program in functional)):
        eager.total.copy_(module.total)
        for _ in range(2):
            x, ours = rows(2), rows(1)
            assert_close(module(x, ours), eager(x, theirs := ours.clone() / 2))
            assert_close((ours, module.total), (theirs, eager.total))


def test_fullgraph_takes_keywords_and_nested_arguments():
    class Nested(nn.Module):
        def forward(self, x, extra=None, *, pair=None):
            return x * extra["scale"][0] + pair.first

    def caller(module):
        return lambda x: module(pair=Pair(None, x + 1), x=x, extra={"scale": [x * 2]})

    keywords = {"extra": {"scale": [rows(2)]}, "pair": Pair(None, rows(2))}
    fast = compile_model(Nested(), [x := rows(2)], kwarg_inputs=keywords)
    assert_close(
        torch.compile(caller(fast), backend="eager", fullgraph=True)(x), caller(Nested())(x)
    )


def test_each_module_brings_its_own_file(models):
    first, second = models[0], compile_model(torch.cos, [rows(4)])
    program = export(nn.Sequential(second, first), (x := rows(4),), strict=True)
    files = [trtcompile.load(io.BytesIO(x.numpy().data)) for x in program.constants.values()]
    assert [x.engines[0].plan for x in files] == [x.engines[0].plan for x in (second, first.inner)]
    assert_close(program.module()(x), models[1](x.cos()))


def test_sizes_that_depend_on_data():
    def positive(x):
        return x.sin()[x > 0]

    fast = compile_model(positive, [x := rows(3)], engines=None, fallbacks=None)
    assert_close(export(fast, (x,)).module()(x), positive(x))
    counts = compile_model(lambda x: (x > 0).sum().item(), [x], engines=None, fallbacks=None)
    with pytest.raises(trtcompile.TrtCompileError, match="cannot be traced"):
        export(counts, (x,))


def test_a_compiled_module_inside_a_model_to_compile(models):
    fast, eager = models
    again = compile_model(fast, [x := rows(4)], engines=2, fallbacks=1)
    assert_close(again(x), eager(x))
