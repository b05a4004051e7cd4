"""Makes a case from a seed: a model, its precision, its profiles, and the sizes to call it at."""

import dataclasses
import random

import torch
from torch import nn

from trtcompile import Input

from . import blocks, layers


@dataclasses.dataclass(frozen=True)
class Mode:
    #: The type of the model and of its inputs.
    dtype: torch.dtype
    #: The type in which eager rounds at least as coarsely as the engine may.
    rounding: torch.dtype
    tf32: bool = False
    precision: torch.dtype | None = None


MODES = {
    "float16": Mode(torch.float16, torch.float16),
    "bfloat16": Mode(torch.bfloat16, torch.bfloat16),
    "float32": Mode(torch.float32, torch.float32),
    "tf32": Mode(torch.float32, torch.float16, tf32=True),
    "precision=float16": Mode(torch.float32, torch.float16, precision=torch.float16),
    "precision=bfloat16": Mode(torch.float32, torch.bfloat16, precision=torch.bfloat16),
}
_MODE_WEIGHTS = (8, 4, 3, 2, 2, 1)

#: TensorRT picks other kernels for widths that are aligned, odd, or very small.
_WIDTHS = ((32, 64, 128, 192), (3, 7, 13, 21, 35, 67, 99), (8, 24, 40, 56, 96), (1, 2, 4, 16, 63))
_WIDE = ((256, 384, 768, 1024), (130, 257, 600, 1001), (64, 512, 2048))

#: For each layout, the largest size of each axis to choose from: in a small model, and otherwise.
_SIZES = {
    layers.Images: {
        "batch": ((1, 2, 3), (1, 2, 4, 8)),
        "height": ((6, 9, 12), (14, 28, 40, 56)),
        "width": ((6, 8, 11), (17, 28, 32, 64)),
    },
    layers.Sequences: {
        "batch": ((1, 2, 3), (1, 2, 4, 8)),
        "time": ((7, 12, 16), (33, 64, 128, 300)),
        "memory": ((5, 9), (16, 77, 128)),
    },
    layers.Rows: {"batch": ((5, 16), (8, 64, 500, 2048))},
}


@dataclasses.dataclass
class Case:
    seed: int
    model: blocks.Model
    mode: str
    runtime: str
    #: The shape of each input, with names for the axes that profiles give.
    shapes: dict[str, tuple]
    #: For each profile, the (min, opt, max) of each named axis.
    profiles: list[dict[str, tuple]]
    #: The profile to pin, and the size of each named axis.
    calls: list[tuple[int, dict[str, int]]]

    def __str__(self):
        fields = (f"{name}: {value}" for name, value in vars(self).items())
        return "\n".join(fields)

    def dtype(self, name):
        return {"ids": torch.int64, "padding": torch.bool}.get(name, MODES[self.mode].dtype)

    def declared(self):
        def ranges(shape, profile):
            axes = [profile.get(axis, (axis,) * 3) for axis in shape]
            keys = ("min_shape", "opt_shape", "max_shape")
            return dict(zip(keys, zip(*axes, strict=True), strict=True))

        return [
            Input(profiles=[ranges(shape, p) for p in self.profiles], dtype=self.dtype(name))
            for name, shape in self.shapes.items()
        ]

    def inputs(self, sizes, device):
        """New random values, made without waiting for the device."""

        def make(name, shape):
            if name == "ids":
                return torch.randint(layers.VOCABULARY, shape, device=device)
            if name == "padding":
                lengths = torch.randint(shape[1], (shape[0], 1), device=device) + 1
                return torch.arange(shape[1], device=device) < lengths
            return torch.randn(shape, dtype=self.dtype(name), device=device)

        return [make(k, [sizes.get(axis, axis) for axis in v]) for k, v in self.shapes.items()]


def generate(seed, small=False, keep=None):
    """The same case on any machine. `keep` cuts the model down to its first blocks."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layout = rng.choices(list(_SIZES), (5, 4, 1))[0]
    is_large = rng.random() < 0.6 and not small
    largest = {axis: rng.choice(sizes[is_large]) for axis, sizes in _SIZES[layout].items()}
    widths = rng.choice(_WIDTHS + _WIDE * (is_large and layout is not layers.Images))
    widths = [width for width in widths if width <= 40 or not small]
    width = 3 if layout is layers.Images and rng.random() < 0.3 else rng.choice(widths)
    positions = largest.get("time") or largest.get("height", 1) * largest.get("width", 1)
    draw = layout(rng, widths, width, positions)

    chain = [draw.block() for _ in range(rng.randint(2, 3 if small else 4))]
    if rng.random() < 0.15:
        chain.insert(rng.randrange(1, len(chain)), blocks.LeftToPyTorch())
    elif rng.random() < 0.35:
        chain.append(draw.head())
    taps = [number for number in range(len(chain) - 1) if rng.random() < 0.3]
    nn.ModuleList(chain).requires_grad_(False).apply(_initialize)
    chain = chain[:keep]

    def shape(channels):
        if layout is layers.Images:
            return ("batch", channels, "height", "width")
        return ("batch", "time", channels) if layout is layers.Sequences else ("batch", channels)

    extras = {"y": shape(draw.side_width), "memory": ("batch", "memory", draw.side_width)}
    extras |= dict.fromkeys(("ids", "padding"), ("batch", "time"))
    needed = [name for block in chain for name in getattr(block, "needs", ())]
    shapes = {"x": shape(width)} | {name: extras[name] for name in needed}
    model = blocks.Model(blocks=nn.ModuleList(chain), inputs=list(shapes), taps=taps).eval()
    mode, runtime = rng.choices(list(MODES), _MODE_WEIGHTS)[0], rng.choice(("cpp", "python"))
    profiles = _profiles(rng, largest)
    return Case(seed, model, mode, runtime, shapes, profiles, _calls(rng, profiles))


def _initialize(module):
    """Keeps activations near 1 at any depth, and gives each bias and statistic a visible effect."""
    if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        module.weight.normal_(std=module.weight[0].numel() ** -0.5)
    elif isinstance(module, nn.ConvTranspose2d):
        module.weight.normal_(std=(module.out_channels / module.weight.numel()) ** 0.5)
    elif isinstance(module, nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm | nn.RMSNorm):
        module.weight.uniform_(0.6, 1.4)
    if isinstance(module, nn.BatchNorm2d):
        module.running_mean.uniform_(-0.5, 0.5)
        module.running_var.uniform_(0.6, 1.8)
    if getattr(module, "bias", None) is not None:
        module.bias.uniform_(-0.5, 0.5)


def _profiles(rng, largest):
    """The last reaches the largest sizes. Most others are one shape, as for decoding."""
    dynamic = [axis for axis, size in largest.items() if size > 1 and rng.random() < 0.6]

    def span(high):
        low = rng.choice((1, 1, rng.randint(1, high - 1)))
        return low, rng.choice((high, high, rng.randint(low, high))), high

    def earlier():
        if rng.random() < 0.25:
            return {axis: span(rng.randint(2, largest[axis])) for axis in dynamic}
        return {axis: (rng.choice((1, rng.randint(1, largest[axis]))),) * 3 for axis in dynamic}

    varying = [earlier() for _ in range(rng.choice((0, 0, 1, 1, 2)) if dynamic else 0)]
    varying.append({axis: span(largest[axis]) for axis in dynamic})
    return [{axis: (size,) * 3 for axis, size in largest.items()} | axes for axes in varying]


def _calls(rng, profiles):
    """At most five shapes, since each costs a kernel compilation; then the first one again."""
    last, calls = len(profiles) - 1, []
    for number, profile in enumerate(profiles):
        calls.append((number, {axis: rng.randint(r[0], r[2]) for axis, r in profile.items()}))
    for corner in (0, 2):
        call = (last, {axis: sizes[corner] for axis, sizes in profiles[last].items()})
        calls += [call] * (call not in calls)
    rng.shuffle(calls)
    return calls + calls[:1] if calls[1:] else calls
