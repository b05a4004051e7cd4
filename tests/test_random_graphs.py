"""Random graphs match eager, under random profiles and with random graph breaks.

TRTCOMPILE_TEST_GRAPHS sets how many are tried.
"""

import os

import torch
from harness import assert_matches, compile_model, ranged
from hypothesis import given, note, reject, settings
from hypothesis import strategies as st
from torch import nn

import trtcompile

#: Each takes two matrices and gives one. They keep integers exact, so no rounding hides a fault.
STEPS = """
    a.t()
    a[1:]
    a[:, :-1]
    a[::2]
    a[-2:]
    a[:, 1::2]
    a[:b.shape[0]]
    a[None][0]
    a.float()
    a.detach()
    a.clone()
    a.contiguous()
    a.reshape(1, a.numel())
    a.reshape(a.shape[1], a.shape[0])
    a.sum(0, keepdim=True).expand(b.shape[0], -1)
    a.flip(0)
    a.roll(1, 1)
    a.repeat(2, 1)
    a.tril()
    a.relu()
    a + b
    a - b.sum(1).sum()
    a @ b.t()
    torch.where(a > 0, a, b)
    torch.cat([a, b])
    torch.cat([b, a], 1)
    torch.nn.functional.pad(a, (1, 0, 0, 2))
    a.sum(1, keepdim=True)
    a.cumsum(0)
    a.gt(0).sum(0, keepdim=True).float()
    a * b.shape[0]
    a + (b.shape[0] - a.shape[1]) // 2
    a - b.numel() % 3
    a + torch.arange(a.shape[1], device=a.device)
    a.new_ones(b.shape[0] + 1, a.shape[1])
    a.add_(1)
    a.relu_()
    a.mul_(b.shape[1])
    a.sub_(b.sum())
    a.copy_(b * 2)
    a.masked_fill_(a > 1, -1)
    (a[:1].zero_(), a)[1]
    (a[:, 1::2].neg_(), a)[1]
    (a.t().add_(2), a)[1]
    a.double().neg().float()
    a.cummax(1).values
    a + a[a > 0].sum()
""".strip().split("\n    ")
BREAKS = ["aten.add", "aten.cat", "aten.slice", "aten.sum", "aten.t", "aten.mul", "aten.reshape"]
#: The axes of each input: a fixed size, or the name of one that varies.
LAYOUTS = [("n", 3), ("n", "m"), ("m", 3), (3, "n"), (2, 3)]


class Graph(nn.Module):
    def __init__(self, steps, outputs):
        super().__init__()
        self.steps, self.outputs = steps, outputs
        self.register_buffer("state", torch.arange(6.0).view(2, 3))

    def forward(self, x, y):
        values = [self.state, y, x]
        for step, *back in self.steps:
            a, b = (values[-1 - i % len(values)] for i in back)
            values.append(eval(step, {"torch": torch, "a": a, "b": b}))
        return values[-1] + 1, x.abs(), [values[-1 - i % len(values)] for i in self.outputs]


def call_at(layouts, sizes):
    shapes = ([sizes.get(axis, axis) for axis in layout] for layout in layouts)
    return tuple(torch.randint(-3, 4, shape).float() for shape in shapes)


def runs(steps, calls):
    try:
        for call in calls:
            Graph(steps, [])(*(x.clone() for x in call))
    except (RuntimeError, IndexError):
        return False
    return True


def draw_range(random):
    low = random.choice([0, 1, 1, 2, 4])
    high = low + random.choice([0, 1, 4, 7])
    return low, random.randint(low, high), high


@settings(max_examples=int(os.environ.get("TRTCOMPILE_TEST_GRAPHS", 12)))
@given(st.randoms(use_true_random=True))
def test_a_random_graph_matches_eager(random):
    layouts = random.choices(LAYOUTS, k=2)
    profiles = [{axis: draw_range(random) for axis in "nm"} for _ in range(random.randint(1, 2))]
    points = [
        {"n": n, "m": m} for p in profiles for n in sorted({*p["n"]}) for m in sorted({*p["m"]})
    ]
    calls = [call_at(layouts, point) for point in points]
    apart = [call_at(layouts, {"n": n, "m": m}) for n, m in ((13, 17), (18, 14))]
    steps, length = [], random.randint(3, 9)
    while len(steps) < length:
        step = (random.choice(STEPS), random.choice([0, 0, 0, 1, 2, 3]), random.randrange(8))
        if runs([*steps, step], calls + apart):
            steps.append(step)
    model = Graph(steps, random.sample(range(8), random.randint(0, 3)))
    breaks = random.sample(BREAKS, random.randint(0, 2))
    note(f"{steps=}\n{model.outputs=}\n{layouts=}\n{profiles=}\n{breaks=}")

    inputs = [
        ranged(*([profile.get(axis, axis) for axis in layout] for profile in profiles))
        for layout in layouts
    ]
    try:
        fast = compile_model(model, inputs, engines=None, fallbacks=None, torch_executed_ops=breaks)
    except trtcompile.ProfileError as error:
        # Export may settle whether a slice such as x[-2:] is clipped, and each way needs a trace.
        if "further traces" not in str(error):
            raise
        reject()
    assert_matches(fast, model, *calls)
