"""`trtcompile::Model` gives eager's results from saved files. See tests/native.py."""

import copy
import dataclasses
import functools

import pytest
import torch
import transformers
from harness import Function, assert_close, ranged
from native import PLACES, Program, Refused
from torch import nn

import trtcompile
from trtcompile import Input
from trtcompile.artifact.format import container, cpp_support, files
from trtcompile.runtime.saving import encoded

pytestmark = pytest.mark.parametrize("place", PLACES)

TINY = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def compiled(model, inputs=None, **options):
    """On the CPU, which keeps the networks for the host, and plans that run on any GPU."""
    model.register_buffer("anchor", torch.zeros(1))  # a model with no tensor would go to the GPU
    fast = trtcompile.compile(model.eval(), inputs, **{"require_full_compilation": True} | options)
    assert fast.engines and not fast.report.repairs
    return fast


def opened(artifact, place):
    program = Program("drive_model", place, artifact.engines)
    program("open_bytes", bytes(encoded(artifact)))
    return program


def outputs(reply):
    return [x for name, x in reply.items() if name != "profile" and not name.startswith("input ")]


@functools.cache
def bert():
    model = transformers.BertModel(transformers.BertConfig(**TINY, num_hidden_layers=1))
    shapes = {"min_shape": (1, 2), "opt_shape": (1, 8), "max_shape": (1, 16)}
    tokens = Input(**shapes, dtype=torch.int64, buckets={1: [8, 16]})
    names = ("token_type_ids", "attention_mask", "input_ids")  # not the example's order
    return model, compiled(model, kwarg_inputs=dict.fromkeys(names, tokens))


def test_the_bert_example(place, tmp_path):
    model, fast = bert()
    trtcompile.save(fast, path := tmp_path / "bert.trtc", external_data=True)
    ids = torch.randint(1, 50, (1, 11))
    printed = Program("bert", place, fast.artifact.engines, [path, *ids[0].tolist()]).finish()
    for line, (name, expected) in zip(printed.splitlines(), model(ids).items(), strict=True):
        heading, values = line.split(":")
        assert heading == f"{name} {tuple(expected.shape)}"
        assert_close(torch.tensor([*map(float, values.split())]), expected.flatten())


def test_bad_calls_are_refused_and_change_nothing(place):
    model, fast = bert()
    ids = torch.randint(50, (1, 5))
    call = {"input_ids": ids, "attention_mask": (ids > 9).long(), "token_type_ids": ids % 2}
    with opened(fast.artifact, place) as cpp:
        for change, message in [
            ({"labels": ids}, "::Error: The call has the unknown input 'labels'"),
            ({"input_ids": ids.int()}, "::Error: input 'input_ids' has dtype int32"),
            ({"input_ids": ids[0]}, "ProfileError: .* takes rank 2"),
            ({"input_ids": ids.repeat(1, 4)}, "ProfileError: .* fits no profile"),
            ({"input_ids": ids[:, :4]}, r"ProfileError: .* needs input_ids.shape\[1\] =="),
        ]:
            with pytest.raises(Refused, match=message):
                cpp("run", **call | change)
        with pytest.raises(Refused, match="ProfileError: There is no profile 'long'"):
            cpp("run", "long", **call)
        for _ in range(3):
            assert_close(outputs(cpp("run", **call)), list(model(**call).values()))
        assert cpp("replays") == {"count": "1"}
    assert cpp.evaluator.runs == [(1, ((1, 8),) * 3)] * 3 * (place == "host")  # the bucket's own


def test_the_generation_example(place, tmp_path):
    config = transformers.LlamaConfig(**TINY, num_hidden_layers=1, initializer_range=0.5)
    model = transformers.LlamaForCausalLM(config).eval()
    tokens = ranged((1, 1), (1, (2, 4, 8)), dtype=torch.int64)
    fast = compiled(trtcompile.StaticCacheLM(model, 40), [tokens, torch.tensor(0)])
    trtcompile.save(fast, path := tmp_path / "lm.trtc")
    ids = torch.tensor([[7, 3, 41, 20, 9]])
    printed = Program("generate", place, fast.artifact.engines, [path, 32, *ids[0].tolist()])
    for _ in range(32):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    assert [*map(int, printed.finish().split())] == ids[0, 5:].tolist()
    assert len(ids.unique()) > 10


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(12.0).view(3, 4).t())

    def forward(self, x, seen, scale):
        self.total.add_(x.amax((0, 1))[:, None].clamp_min(0))
        seen.mul_(2)
        y = x * scale + self.total[:, 0]
        views = y.flatten(1), y.permute(2, 0, 1), y[:, :, 1::2], y[0, 0], y.transpose(0, -1)
        return {"y": y, "views": views, "size": x.shape[1] * 3 - 1, "total": self.total}, x, None


@functools.cache
def stateful():
    """Two axes of `x` are padded, and one of `seen`, which is written to."""
    profiles = [
        {"name": "few", "min_shape": (1, 1, 4), "opt_shape": (2, 4, 4), "max_shape": (2, 4, 4)},
        {"name": "many", "min_shape": (1, 1, 4), "opt_shape": (4, 4, 4), "max_shape": (4, 6, 4)},
    ]
    x = Input(profiles=profiles, buckets={0: [2, 4], 1: [4, 6]}, pad_value=-1.5)
    seen = {"min_shape": (1,), "opt_shape": (8,), "max_shape": (8,), "buckets": {0: [8]}}
    inputs = [x, Input(**seen, dtype=torch.int64, pad_value=2**33 + 1), torch.tensor(2.0)]
    return compiled(Stateful(), inputs).artifact


def assert_like_eager(cpp, eager, shape, profile="", label="x"):
    x, seen = torch.randn(*shape, 4), torch.randint(9, (3,))
    reply = cpp("run", profile, **{label: x}, seen=seen, scale=3)
    result, *_ = eager(x, seen, 3.0)
    assert (float(reply.pop("0.size")), reply.pop("2")) == (result["size"], "None")
    assert_close(outputs(reply), [result["y"], *result["views"], result["total"], x])
    assert_close((reply["input seen"], cpp("buffers")["total"]), (seen, eager.total))
    return reply


def test_padding_views_buffers_and_pins(place):
    eager = Stateful()
    with opened(stateful(), place) as cpp:
        for shape, profile in [((1, 3), "0"), ((2, 4), "0"), ((3, 5), "1"), ((4, 6), "1")] * 3:
            assert assert_like_eager(cpp, eager, shape)["profile"] == profile
        assert assert_like_eager(cpp, eager, (2, 4), "many", label="x+")["profile"] == "1"
        cpp("pin", "few")
        with pytest.raises(Refused, match="outside the pinned profile 0"):
            assert_like_eager(cpp, eager, (3, 5))
        cpp("pin")
        cpp("reset")
        reply = assert_like_eager(cpp, eager := Stateful(), (2, 4))
        assert [*reply][1:4] == ["0.y", "0.views.0", "0.views.1"]

        again = cpp("run", **{"x<0.y": 0}, seen=torch.ones(8).long(), scale=torch.tensor(0.5))
        assert_close(again["0.y"], eager(reply["0.y"], torch.ones(8), 0.5)[0]["y"])
        assert_close(again["1"], reply["0.y"])

        if place == "host":  # a caller's graph must not hold memory that later calls reuse
            assert cpp("pretend_to_capture") == {"scratch": "0"}
            assert_like_eager(cpp, eager, (3, 5))
            assert int(cpp("pretend_to_capture")["scratch"]) > 3  # the engine's, and what is padded


def test_warming_up_checks_and_captures_and_keeps_the_buffers(place):
    artifact = stateful()
    strict = dataclasses.replace(artifact.options, refuse_new_shapes=True)
    with opened(dataclasses.replace(artifact, options=strict), place) as cpp:
        with pytest.raises(Refused, match="ProfileError: refuse_new_shapes"):
            assert_like_eager(cpp, eager := Stateful(), (1, 3))
        cpp("warm_up")
        before = int(cpp("replays")["count"])
        for shape in ((1, 3), (3, 5), (4, 2)):
            assert_like_eager(cpp, eager, shape)
        assert int(cpp("replays")["count"]) == before + 3
        assert int(cpp("check")["count"]) == len(artifact.engines[0].checks) > 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_profile_that_fails_its_check_is_not_served(place, dtype):
    def model(x, mask):
        return x * 2, mask.logical_not()

    shapes = (2,), ((3, 40, 64),)
    inputs = [ranged(*shapes, dtype=dtype), ranged(*shapes, dtype=torch.bool)]
    artifact = compiled(Function(model), inputs).artifact
    (engine,) = artifact.engines
    last = engine.checks[-1]
    wrong = dataclasses.replace(last.outputs[0], values=[-x for x in last.outputs[0].values])
    checks = (*engine.checks[:-1], dataclasses.replace(last, outputs=(wrong, last.outputs[1])))
    few, many = ((torch.randn(n).to(dtype), torch.rand(n) > 0.5) for n in (2, 5))
    with opened(artifact, place) as cpp:
        cpp("warm_up", x=many[0], mask=many[1])
        cpp(
            "open_bytes",
            bytes(encoded(artifact.with_engines([dataclasses.replace(engine, checks=checks)]))),
        )
        with pytest.raises(Refused, match=r"Mismatch: .* profile 1: engine_0 .* other values"):
            cpp("warm_up")
        with pytest.raises(Refused, match="Mismatch"):
            cpp("run", args_0=many[0], args_1=many[1])
        assert_close(outputs(cpp("run", args_0=few[0], args_1=few[1])), [*model(*few)])


class Branching(nn.Module):
    def forward(self, x):
        y = x.sin() if x.shape[0] % 3 else x.cos()
        return y.t().tanh().repeat(1, 2)[:, x.shape[0] // 2 :]


def test_variants_and_engines_in_a_row(place):
    options = {"torch_executed_ops": {"aten.t"}, "min_block_size": 1}
    fast = compiled(
        Branching(), [ranged(((2, 4, 9), 5))], require_full_compilation=False, **options
    )
    assert [len(variant.engines) for variant in fast.variants] == [2, 2]
    with opened(fast.artifact, place) as cpp:
        cpp("warm_up")
        for x in map(torch.randn, [(n, 5) for n in range(2, 10)]):
            assert_close(cpp("run", x=x)["output"], Branching()(x))


def test_format_1_with_an_int_and_kernels(place, tmp_path, monkeypatch):
    class Repeats(nn.Module):
        def forward(self, x, n):
            return x.repeat(n, 1) + 1

    shapes = None, torch.export.Dim.DYNAMIC(min=2, max=6)
    program = torch.export.export(Repeats(), (x := torch.randn(2, 3), 4), dynamic_shapes=shapes)
    fast = trtcompile.compile(program, runtime="reference")
    trtcompile.save(fast, path := tmp_path / "model.trtc")
    document, parts = files.read(path)
    assert cpp_support.needs_torch(document) == []
    old = copy.deepcopy(document)
    for key in ("prepared", "cuts", "inductor", "layouts", "results"):
        del old[key]
    del old["engines"][0]["fixed"]
    old["engines"][0]["kernels"] = len(parts)
    monkeypatch.setattr(container, "FORMAT", 1)
    files.write(path, old, [*parts, b"stale kernels"], external=False)
    with Program("drive_model", place, fast.artifact.engines) as cpp:
        cpp("open", path)
        cpp("warm_up")
        assert_close(cpp("run", n=5, x=x)["output"], Repeats()(x, 5))
    assert cpp.evaluator.kernels == [b"stale kernels"] * (place == "host")


def test_a_weight_budget(place, tmp_path):
    model, x = (
        nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)),
        torch.randn(2, 512),
    )
    fast = compiled(model, [x], stream_weights=True)
    trtcompile.save(fast, path := tmp_path / "model.trtc")
    trtcompile.save(compiled(model, [x]), plain := tmp_path / "plain.trtc")
    with Program("drive_model", place, fast.artifact.engines) as program:
        for budget, replays in [(1024, "0"), (1 << 30, "1")]:
            program("open_with_budget", path, bytes=budget)
            for _ in range(3):
                assert_close(outputs(program("run", input=x)), [model(x)])
            assert program("replays")["count"] == replays
        with pytest.raises(Refused, match=r"UnsupportedModel.*stream_weights=True"):
            program("open_with_budget", plain, bytes=0)
