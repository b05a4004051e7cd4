"""A model that is saved and loaded does what it did before."""

import collections
import dataclasses
import enum
import gzip
import io
import math
import sys

import pytest
import torch
from harness import DEVICE, assert_close, assert_matches, compile_model, on_device, ranged
from torch import nn
from torch.utils import _pytree as pytree

import trtcompile
from trtcompile import ProfileError, TrtCompileError
from trtcompile.artifact.bindings import OutputSpec
from trtcompile.artifact.format import signatures, tables, values
from trtcompile.artifact.format.programs import Reader, Writer

Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    bias: torch.Tensor | None = None


torch.export.register_dataclass(Batch)


@torch.library.custom_op("saved_test::scale", mutates_args=())
def scale(x: torch.Tensor, by: float, *, mode: str = "up") -> torch.Tensor:
    return x * by if mode == "up" else x / by


@torch.library.custom_op("saved_test::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


scale.register_fake(lambda x, by, mode="up": torch.empty_like(x))


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.inner.register_buffer("total", torch.zeros(4))

    def forward(self, x, y):
        self.inner.total.add_(x.sum(0))
        y.mul_(2)
        return torch.lgamma(self.inner(x).abs() + 1) * y + self.inner.total


def test_profiles_conditions_breaks_and_mutations_survive(reload):
    model, rows = Running().to(DEVICE), ranged((1, 4), ((2, 4, 8), 4))
    fast = compile_model(model, [rows, rows], engines=None, fallbacks=None)
    first = on_device((torch.randn(3, 4), torch.randn(3, 4)))
    with torch.no_grad():
        model(*on_device(first)), fast(*first)  # the file holds the buffer as it is now
    loaded = reload(fast, external_data=True)
    assert (loaded.report, loaded.profile_table) == (fast.report, fast.profile_table)
    assert [x.spec for x in loaded.engines] == [x.spec for x in fast.engines]
    assert loaded.artifact.program.capturable == fast.artifact.program.capturable
    assert_matches(loaded, model, *[(torch.randn(n, 4), torch.randn(n, 4)) for n in (1, 8)])
    assert loaded.engines[0].active_profile_index == 1
    with pytest.raises(ProfileError, match="the model needs"):
        loaded(*on_device((torch.randn(3, 4), torch.randn(4, 4))))
    with pytest.raises(TrtCompileError, match="shares memory"):
        loaded(first[0], first[0])


def branches(x):
    return torch.cond(x.sum() > 0, lambda a: a.view(-1).i0(), lambda a: a.view(-1) + 1, (x * 2,))


def loop(x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda i, a: i < 3, lambda i, a: (i + 1, a * 2), (start, x + 1))[1]


def custom(x):
    y = scale(x + 1, math.inf, mode="'\n\"down") + scale(x, 0.5)
    bump(y)
    return y * 3


def sizes(x):
    kept = x[x > 0]
    spectrum = torch.fft.rfft(x * 2, n=x.shape[0] * 2 + 1, dim=0) * (1 + 2j)
    tail = kept.new_ones(kept.shape[0] * 2 + 1) * (kept.shape[0] - 1)
    return spectrum.real[: x.shape[0] // 2] + 1, tail, x.shape[0] * 3, None


def constants(x):
    table = torch.arange(8.0, dtype=torch.float64, device=x.device).reshape(4, 2).T
    noise = torch.rand(x.shape, dtype=torch.float16, device=x.device)
    return ((x + 1).double() @ table.T).float() + (noise[:, :2] < 2), table


@pytest.mark.parametrize("function", [branches, loop, custom, sizes, constants])
def test_what_runs_in_pytorch_survives(reload, function):
    fast = compile_model(function, [ranged(((2, 4, 8), 4))], engines=None, fallbacks=None)
    assert fast.report.fallback_ops
    assert_matches(reload(fast), function, (torch.rand(3, 4),), (torch.randn(8, 4) - 1,))


def test_an_int_input_survives(reload):
    class Head(nn.Module):
        def forward(self, x, n):
            return x.repeat(n, 1) + 1

    shapes = (None, torch.export.Dim.DYNAMIC(min=2, max=6))
    program = torch.export.export(Head(), on_device((torch.ones(2, 3), 4)), dynamic_shapes=shapes)
    loaded = reload(compile_model(program))
    assert_matches(loaded, Head(), (torch.randn(2, 3), 5))
    spec = dataclasses.replace(loaded.engines[0].spec, outputs=(OutputSpec("y", torch.half, 0),))
    assert [x.dtype for x in spec.table.inputs] == [torch.float32, None]
    assert tables.decode_spec(tables.encode_spec(spec)) == spec


class Nested(nn.Module):
    def forward(self, pair, batches, flag=True, *, scale=2.0, unused=None):
        x = (pair.low + pair.high + batches[0]["a"].x) * scale
        return {"pair": Pair(x, [x + 1]), 3: Batch(x + 2), "ordered": collections.OrderedDict(z=-x)}


@pytest.fixture(scope="module")
def nested():
    a, b, c = on_device(list(torch.randn(3, 2, 2)))
    args = (Pair(a, b), [{"a": Batch(c)}])
    return compile_model(Nested(), args, kwarg_inputs={"scale": 0.5}), args


def test_the_signature_survives(reload, nested):
    fast, (pair, batches) = nested
    loaded = reload(fast)
    assert_close(loaded(pair, batches=batches, scale=0.5), Nested()(pair, batches, scale=0.5))
    assert_close(loaded(pair, batches, True, scale=0.5), Nested()(pair, batches, scale=0.5))
    with pytest.raises(TrtCompileError, match=r"constant 0\.5"):
        loaded(pair, batches)
    with pytest.raises(TrtCompileError, match="'flag'"):
        loaded(pair, batches, False, scale=0.5)


def test_absent_classes_get_stand_ins(reload, nested, monkeypatch, tmp_path):
    fast, (pair, batches) = nested
    expected = Nested()(pair, batches, scale=0.5)

    def forget():
        patch.delitem(pytree.SUPPORTED_NODES, Batch)
        patch.delattr(sys.modules[__name__], "Pair")

    with monkeypatch.context() as patch:
        loaded = reload(fast, between=forget)
    result = loaded(pair, batches, scale=0.5)
    assert type(result["pair"]) is not Pair
    assert isinstance(result[3], signatures.Record)
    assert_close(result["pair"].high, expected["pair"].high)
    assert_close([result[3].x, result[3]["x"], result[3][0]], [expected[3].x] * 3)
    with pytest.raises(TrtCompileError, match=r"fields \['x'\], but got \['x', 'bias'\]"):
        loaded(pair, [{"a": Batch(pair.low, pair.low)}], scale=0.5)
    # Saved once more, it finds the real classes again.
    assert_close(reload(loaded, tmp_path / "again.trtc")(pair, batches, scale=0.5), expected)


def test_hugging_face_and_torch_result_classes():
    output = pytest.importorskip("transformers.modeling_outputs").CausalLMOutput
    x = torch.ones(2)
    tree = [output(logits=x, attentions=(x, x)), torch.max(x, 0), collections.deque([x])]
    data = signatures._encode(structure := pytree.tree_structure(tree))
    assert signatures._decode(data) == structure
    data["children"][0]["class"] = "this:Output"  # importing `this` would print
    record = signatures._decode(data).unflatten(range(6))[0]
    assert (record.logits, record["attentions"], record[:1]) == (0, (1, 2), (0,))
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(24.0).reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        torch.arange(24).reshape(2, 3, 4).permute(2, 0, 1).bfloat16(),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor(True),
        torch.empty(2, 0, dtype=torch.int8),
    ],
)
def test_tensors_keep_their_values_and_strides(tensor):
    writer = Writer(torch.device("cpu"))
    data = writer.tensor(tensor)
    loaded = Reader(list(map(bytes, writer.parts)), DEVICE).tensor(data)
    torch.testing.assert_close(loaded, tensor.to(DEVICE), rtol=0, atol=0, check_stride=True)


def test_values_keep_their_types():
    value = [1, 1.0, True, -0.0, -math.inf, math.nan, 2**70, 1j, (None, "x"), {1: slice(2)}]
    value += [torch.bfloat16, torch.strided, torch.channels_last]
    assert repr(values.decode(values.encode(value))) == repr(value)


def test_devices_are_bound_at_load():
    fast = compile_model(constants, [torch.ones(2, 4)], engines=None, fallbacks=None)
    writer = Writer(DEVICE)
    data = writer.graph(fast.artifact.program.code, is_program=True)
    arities = [len(engine.profile_table.inputs) for engine in fast.engines]
    code = Reader(list(map(bytes, writer.parts)), torch.device("meta")).graph(data, arities)
    devices = [node.kwargs["device"] for node in code.graph.nodes if "device" in node.kwargs]
    assert (
        {device.type for device in devices} == {x.device.type for x in code.buffers()} == {"meta"}
    )


def test_options_are_saved_and_overridden(tmp_path):
    path = tmp_path / "model.trtc"
    fast = compile_model(torch.relu, [torch.ones(2)], auto_select_profiles=False, max_cuda_graphs=3)
    trtcompile.save(fast, path)
    assert not trtcompile.load(path).engines[0].auto_select_profiles
    loaded = trtcompile.load(str(path), device="cpu", auto_select_profiles=True)
    assert loaded.engines[0].auto_select_profiles
    assert loaded.placement.options.max_cuda_graphs == 3
    assert trtcompile.load(path, use_python_runtime=False).placement.options.runtime == "auto"
    with pytest.raises(TrtCompileError, match="only on a GPU"):
        loaded(torch.ones(2))
    for options, message in [
        ({"workspace_size": 1}, "fixed when the model was compiled"),
        ({"cuda_graph": True}, "Did you mean 'cuda_graphs'"),
        ({"device": "cuda:99"}, "Cannot load onto cuda:99"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cpu", "runtime": "python"}, "needs a GPU"),
    ]:
        with pytest.raises(TrtCompileError, match=message):
            trtcompile.load(path, **options)


def test_what_cannot_be_saved(tmp_path):
    def prints(x):
        torch.ops.aten._print("hello")
        return x + 1

    path, x = tmp_path / "model.trtc", [torch.ones(2)]
    fast = compile_model(torch.relu, x)
    for module, target, message in [
        (nn.ReLU(), path, "not a ReLU"),
        (compile_model(torch.relu, x, engines=0, dryrun=True), path, "dry run"),
        (compile_model(prints, x, engines=None, fallbacks=None), path, "aten::_print"),
        (fast, tmp_path, "not a regular file"),
        (fast, tmp_path / "absent" / "model.trtc", "No such file"),
        (fast, None, "path of a file"),
    ]:
        with pytest.raises(TrtCompileError, match=message):
            trtcompile.save(module, target)
    assert not list(tmp_path.iterdir())


class Side(enum.IntEnum):
    LEFT = 1


@dataclasses.dataclass
class Box:
    x: torch.Tensor
    side: Side
    device: torch.device


@pytest.mark.parametrize("is_imported", [True, False])
def test_unregistered_objects_and_neutral_keywords_survive(reload, monkeypatch, is_imported):
    class Model(nn.Module):
        def forward(self, box, **kwargs):
            return Box(box.x * 2, box.side, box.x.device), Box

    box = Box(torch.randn(3, device=DEVICE), Side.LEFT, DEVICE)

    def forget():
        for name in () if is_imported else ("Box", "Side"):
            monkeypatch.delattr(sys.modules[__name__], name)

    result, cls = reload(compile_model(Model(), [box]), between=forget)(
        box, return_dict=True, y=None
    )
    assert_close(result.x, box.x * 2)
    assert (result.side.name, result.device, cls) == ("LEFT", DEVICE, type(result))
    assert (cls is type(box)) == (result.side is box.side) == is_imported


def test_file_objects(tmp_path):
    fast, path = compile_model(torch.relu, [torch.ones(2)]), tmp_path / "model.trtc"
    trtcompile.save(fast, path)
    (buffer := io.BytesIO()).write(b"header")
    trtcompile.save(fast, buffer)
    assert buffer.getvalue() == b"header" + path.read_bytes()
    with gzip.open(tmp_path / "model.gz", "wb") as file:
        trtcompile.save(fast, file)
    buffer.seek(len(b"header"))
    with gzip.open(tmp_path / "model.gz") as zipped, path.open("rb", buffering=0) as raw:
        for file in (buffer, zipped, raw):
            assert trtcompile.load(file).engines[0].plan == fast.engines[0].plan

    trtcompile.save(fast, path, external_data=True)
    with path.open() as text, path.open("rb") as binary:
        for call, message in [
            (lambda: trtcompile.load(buffer), "BytesIO is truncated"),
            (lambda: trtcompile.load(text), "Open it with 'rb'"),
            (lambda: trtcompile.load(binary), "model.trtc keeps its engines in a second file"),
            (lambda: trtcompile.save(fast, binary), "Open it with 'wb'"),
            (lambda: trtcompile.save(fast, io.StringIO()), "Open it with 'wb'"),
            (lambda: trtcompile.save(fast, buffer, external_data=True), "needs a path"),
        ]:
            with pytest.raises(trtcompile.TrtCompileError, match=message):
                call()
