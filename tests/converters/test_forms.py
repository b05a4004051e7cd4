"""Every form of every decision can be forced, gives another engine, and matches eager."""

import pytest
import torch
import torch.nn.functional as F
from harness import Function, assert_matches, compile_model, ranged
from torch import nn

from trtcompile import TrtCompileError
from trtcompile.artifact.choices import FORMS, Choices
from trtcompile.artifact.ops import expert_linear, rotate_rows

ROWS = [(1, 1, 512), (1, (2, 4, 8), 512)]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(512, 16), nn.Linear(512, 16)

    def forward(self, x):
        return self.gate(x).sigmoid() * self.up(x)


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.values = (nn.Buffer(torch.randn(1, 2, 512, 16)) for _ in range(2))

    def forward(self, query):
        return F.scaled_dot_product_attention(query, self.keys, self.values, enable_gqa=True)


class Routed(nn.Module):
    """The experts are unevenly loaded, and some rows name none."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(3, 16, 8))

    def forward(self, x):
        return expert_linear(x, self.weights, (x[:, 0] * 2).long().clamp(min=-1))


#: By decision or the start of one: the model, its input's profiles, and options.
CASES = {
    "fusion": (Gated, ROWS, {}),
    "optimum": (Gated, ROWS, {}),
    "matmul": (lambda: Function(lambda x: x @ x.mT), [((1, 2, 65_536), 2, 8)], {}),
    "projections": (Gated, ROWS, {}),
    "linear": (lambda: nn.Linear(512, 16), ROWS, {}),
    "linear.rows": (lambda: nn.Linear(8, 16), [(1, 197, 8), ((2, 3, 4), 197, 8)], {}),
    "linear.int8_operands": (lambda: nn.Linear(512, 16), ROWS, {"weight_dtype": torch.int8}),
    "linear.many_rows": (lambda: nn.Linear(512, 16), ROWS, {"weight_dtype": torch.int8}),
    "linear.fp8_input": (lambda: nn.Linear(512, 16), ROWS, {"weight_dtype": torch.float8_e4m3fn}),
    "attention": (Attend, [(1, 4, 1, 16), (1, 4, (2, 4, 8), 16)], {}),
    "attention.mask": (
        lambda: Function(lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :1].mT > -1)),
        [((1, 2, 3), 2, (2, 4, 8), 16)],
        {},
    ),
    "convolution": (lambda: nn.Conv2d(3, 8, 5, 2, 2), [((1, 2, 3), 3, 12, 12)], {}),
    "convolution.depthwise": (
        lambda: nn.Conv2d(4, 4, (3, 2), (2, 1), (2, 0), (1, 2), groups=4),
        [((1, 2, 3), 4, (5, 8, 12), 7)],
        {},
    ),
    "convolution.one_pixel": (
        lambda: nn.Sequential(nn.Conv2d(12, 6, (3, 2)), nn.Conv2d(6, 8, 1)),
        [(1, 12, 3, 2), ((2, 3, 4), 12, 3, 2)],
        {},
    ),
    "convolution.sum": (lambda: nn.Conv1d(32, 8, 3, 2, 2), [((1, 2, 3), 32, 12)], {}),
    "gelu": (lambda: nn.Sequential(nn.Linear(512, 16), nn.GELU()), ROWS, {}),
    "layer_norm": (lambda: nn.LayerNorm(8), [((1, 2, 3), 4, (5, 8, 12), 8)], {}),
    "mean": (
        lambda: Function(lambda x: x * x.mean((-1, 2), True) + F.adaptive_avg_pool2d(x, 1)),
        [(1, 72, 5, 7), ((2, 4, 8), 72, 5, 7)],
        {},
    ),
    "experts": (Routed, [((1, 2, 6), 8), ((7, 8, 40), 8)], {}),
    "rotation": (
        lambda: Function(lambda x: rotate_rows(x, (x[:, 0, 0] * 9).long(), 1)),
        [(4, 1, 8), (4, (2, 4, 8), 8)],
        {},
    ),
    "group_norm": (lambda: nn.GroupNorm(2, 4), [((1, 2, 3), 4, (5, 8, 12), 7)], {}),
    "recurrence": (lambda: nn.RNN(8, 8), [(3, (1, 2, 3), 8)], {}),
    "max_pool": (lambda: nn.MaxPool2d(3, 2, 1), [((1, 2, 3), 3, 12, 12)], {}),
}


# lowering/test_quantization.py has the forms that round their input.
@pytest.mark.parametrize("decision", [x for x in FORMS if x != "linear.quantized_input"])
def test_each_form_matches_eager(decision):
    create, profiles, options = CASES.get(decision) or CASES[decision.partition(".")[0]]
    model = create().half()
    if dtype := options.get("weight_dtype"):  # weights that this type holds exactly
        model.weight.data = torch.randint(-127, 128, (16, 512)).to(dtype).half() / 1024
        model.weight.data[:, 0] = (127 if dtype == torch.int8 else 448) / 1024
    shapes = [[n if isinstance(n, int) else min(n[2], 9) for n in axes] for axes in profiles]
    plans = set()
    for form in FORMS[decision]:
        choices = Choices({(decision, ""): form})
        inputs = [ranged(*profiles, dtype=torch.half)]
        fast = compile_model(model, inputs, choices=choices, verify=False, **options)
        assert_matches(fast, model, *((torch.randn(shape).half(),) for shape in shapes))
        assert fast.artifact.choices == choices
        plans.add(fast.engines[0].plan)
    assert len(plans) == len(FORMS[decision])


def test_a_form_can_be_forced_for_one_node_or_one_size():
    model, x = nn.Sequential(*[nn.MaxPool2d(2)] * 2), torch.randn(1, 2, 8, 8)

    def plan(**places):
        forms = {("max_pool", place): form for place, form in places.items()}
        return compile_model(model, [x], choices=Choices(forms)).engines[0].plan

    second = plan(max_pool2d_1="layer")
    assert second not in (plan(), plan(**{"": "layer"}))
    assert second == plan(**{"aten.max_pool2d.default(float32[1, 2, 4, 4])": "layer"})
    assert second == plan(**{"": "layer", "max_pool2d": "slices"})


def test_an_op_can_be_left_to_pytorch():
    choices, x = Choices(in_torch={"cos": "it was chosen"}), torch.randn(3)
    fast = compile_model(
        lambda x: x.sin().cos().exp(), [x], choices=choices, engines=2, fallbacks=1
    )
    assert_matches(fast, lambda x: x.sin().cos().exp(), (x,))
    assert fast.report.fallbacks[0].reason == "it was chosen"


def test_an_unknown_form_is_refused():
    with pytest.raises(TrtCompileError, match="'max_pool' has no form 'fast'"):
        Choices({("max_pool", ""): "fast"})
