"""Draws random blocks that fit the tensor before them. Each method returns a module."""

import math

import torch
from torch import nn

from . import blocks

VOCABULARY = 61

_ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU, nn.Hardswish),
    *(nn.ReLU6, nn.Hardtanh, nn.ELU, nn.Softplus, lambda: nn.GELU("tanh")),
)


class Rows:
    """For [batch, channels]. The other layouts add their own blocks to these."""

    dim, inner_dims = -1, ()
    menu = ("branches",) * 4 + ("residual",) * 2
    menu += ("unit", "gated", "two_inputs", "two_inputs", "along_axis", "recentre", "pick")

    def __init__(self, rng, widths, width, positions=1):
        self.rng, self.widths = rng, widths
        #: The channels of the latest block's result.
        self.width = width
        #: The most pixels or tokens that it has, and whether those are still the input's.
        self.positions, self.is_aligned = positions, True
        #: The channels of the inputs `y` and `memory`.
        self.side_width = self.any_width()

    def block(self):
        return getattr(self, self.rng.choice(self.menu))()

    def chance(self, probability):
        return self.rng.random() < probability

    def any_width(self):
        return self.rng.choice(self.widths)

    def any_join(self):
        return "add" if self.chance(0.35) else self.rng.choice(list(blocks.JOINS))

    def any_groups(self, before, after):
        return self.rng.choice((1, 1, 1, math.gcd(before, after), math.gcd(before, after, 4)))

    def change_width(self, width=None):
        before, self.width = self.width, width or self.any_width()
        return before, self.width

    def rescale(self, factor):
        self.positions, self.is_aligned = math.ceil(self.positions * factor), False

    # Parts of blocks

    def projection(self, before, after):
        if self.chance(0.1):
            return blocks.Matmul(matrix=nn.Parameter(torch.randn(before, after) / before**0.5))
        return nn.Linear(before, after, bias=self.chance(0.7))

    def norm(self, width):
        if width < 4:  # so few values may be nearly equal, and their norm is then all rounding
            return nn.Identity()
        if self.chance(0.2):
            return blocks.PlainRMSNorm()
        return self.rng.choice((nn.LayerNorm, nn.LayerNorm, nn.RMSNorm))(width, eps=1e-2)

    def layer(self, before, after, **settings):
        """A projection, and perhaps a norm and an activation."""
        parts = [self.projection(before, after, **settings)]
        if self.chance(0.25):
            parts.append(self.norm(after))
        if self.chance(0.45):
            parts.append(self.rng.choice(_ACTIVATIONS)())
        return nn.Sequential(*parts) if parts[1:] else parts[0]

    def joined(self, branches, join=None):
        join = join or self.any_join()
        return blocks.Branches(branches=nn.ModuleList(branches), join=join, dim=self.dim)

    # Blocks

    def unit(self):
        return self.layer(*self.change_width())

    def branches(self, **settings):
        before, after = self.change_width()
        branches = []
        for _ in range(self.rng.choice((2, 2, 2, 3, 4))):
            if self.chance(0.2):
                hidden = self.any_width()
                deep = self.layer(before, hidden), self.layer(hidden, after, **settings)
                branches.append(nn.Sequential(*deep))
            else:
                branches.append(self.layer(before, after, **settings))
        if self.chance(0.2):
            self.width *= len(branches)
            return self.joined(branches, "cat")
        return self.joined(branches)

    def residual(self):
        width, hidden = self.width, self.any_width()
        body = [self.norm(width)] if self.chance(0.4) else []
        body += [self.layer(width, hidden), self.layer(hidden, width)]
        return self.joined([nn.Identity(), nn.Sequential(*body)])

    def gated(self):
        before, after = self.change_width()
        return blocks.GatedUnit(
            project=self.projection(before, 2 * after),
            gate=self.layer(after, after) if self.chance(0.4) else nn.Identity(),
            interleaved=self.chance(0.3),
            join=self.any_join(),
            dim=self.dim,
        )

    def two_inputs(self):
        if not self.is_aligned:
            return self.branches()
        before, after = self.change_width()
        left, right = self.layer(before, after), self.layer(self.side_width, after)
        join = "select" if self.chance(0.2) else self.any_join()
        return blocks.TwoInputs(left=left, right=right, join=join, dim=self.dim)

    def along_axis(self):
        op, dim = map(self.rng.choice, (list(blocks.ALONG_AXIS), (self.dim, *self.inner_dims)))
        return nn.Sequential(blocks.AlongAxis(op=op, dim=dim), self.unit())

    def recentre(self):
        def one():
            dims = (self.dim, *self.inner_dims)
            dims = self.rng.sample(dims, self.rng.randint(1, len(dims)))
            op = self.rng.choice(list(blocks.REDUCTIONS))
            return blocks.Recentre(op=op, dims=dims, gated=self.chance(0.5))

        return nn.Sequential(*(one() for _ in range(self.rng.randint(1, 2))))

    def pick(self):
        ops = ("index_select", "gather", "roll", "repeat") + ("topk", "sort") * (self.width <= 512)
        before, after = self.change_width(self.rng.randint((self.width + 1) // 2, self.width))
        order = nn.Buffer(torch.randint(before, (after,)))
        return blocks.PickChannels(op=self.rng.choice(ops), order=order, dim=self.dim)

    def head(self):
        classify = Rows(self.rng, self.widths, self.width).branches()
        op = self.rng.choice(("mean", "mean", "amax"))
        return blocks.Head(op=op, dims=self.inner_dims or (0,), classify=classify)


class Sequences(Rows):
    inner_dims = (1,)
    menu = Rows.menu + ("attention",) * 5 + ("bilinear",) * 2 + ("embedding", "retime")

    def projection(self, before, after):
        if before > 512 or self.chance(0.85):
            return super().projection(before, after)
        taps, dilation = self.rng.randint(1, 5), self.rng.choice((1, 1, 2))
        groups = self.any_groups(before, after)
        convolve = nn.Conv1d(before, after, taps, dilation=dilation, groups=groups)
        return blocks.CausalConvolution(convolve=convolve)

    def attention(self, alone=False):
        """With `alone`, it takes none of the model's other inputs."""
        sizes = (2, 3, 8, 13, 16, 20, 32, 40, 64, 64, 80, 128)
        size = self.rng.choice([n for n in sizes if n <= max(self.widths)])
        heads, kv_heads = self.rng.choice(((1, 1), (2, 2), (3, 3), (4, 4), (4, 1), (6, 2), (8, 4)))
        crosses = not alone and self.chance(0.25)
        masks = ("none", "causal", "alibi", "window")
        if self.is_aligned and not alone and not crosses:
            masks += ("padding", "padding", "additive_padding")
        mask = self.rng.choice(masks)
        return blocks.Attention(
            query=self.projection(self.width, heads * size),
            key_value=nn.Linear(self.side_width if crosses else self.width, 2 * kv_heads * size),
            output=self.projection(heads * size, self.width),
            head_size=size,
            mask=mask,
            rotary=size % 2 == 0 and self.chance(0.3),
            fused=self.chance(0.6),
            needs=("memory",) * crosses + ("padding",) * mask.endswith("padding"),
        )

    def bilinear(self):
        (before, after), inner = self.change_width(), min(self.any_width(), 96)
        query, key, value = (self.layer(before, width) for width in (inner, inner, after))
        return blocks.Bilinear(query=query, key=key, value=value, keys_first=self.chance(0.5))

    def embedding(self):
        if not self.is_aligned:
            return self.residual()
        project = self.unit()
        return blocks.AddEmbedding(project=project, table=nn.Embedding(VOCABULARY, self.width))

    def retime(self):
        op = self.rng.choice(("every_other", "last") + ("mirror",) * (self.positions <= 256))
        self.rescale({"every_other": 0.5, "last": 1 / self.positions, "mirror": 2}[op])
        return nn.Sequential(blocks.Retime(op=op), self.branches())


class Images(Rows):
    dim, inner_dims = 1, (2, 3)
    menu = (*Rows.menu, "strided", "pool", "upsample", "deconvolve", "deconvolve", "pyramid")
    menu += ("squeeze_excite", "volume", "attention")

    def projection(self, before, after, stride=1):
        if stride == 1 and self.chance(0.08):
            return blocks.ChannelsLast(inner=nn.Linear(before, after))
        kernels = [(1, 1), (3, 3)] * 4 + [(1, 3), (3, 1), (1, 7)] + [(5, 5), (7, 7)] * (before < 65)
        kernel, dilation = self.rng.choice(kernels), self.rng.choice((1, 1, 1, 1, 2, 3))
        kind = nn.ConvTranspose2d if stride == 1 and self.chance(0.07) else nn.Conv2d
        return kind(
            *(before, after, kernel, stride),
            padding=tuple(taps // 2 * dilation for taps in kernel),
            dilation=dilation,
            groups=self.any_groups(before, after),
            bias=self.chance(0.7),
        )

    def norm(self, width):
        groups = [n for n in (1, 2, 3, 8, 32) if width % n == 0 and width >= 4 * n]
        if not groups or self.chance(0.6):
            return nn.BatchNorm2d(width)
        if self.chance(0.6):
            return nn.GroupNorm(self.rng.choice(groups), width, eps=1e-2)
        return blocks.ChannelsLast(inner=nn.LayerNorm(width, eps=1e-2))

    def strided(self):
        stride = self.rng.choice((2, 2, 3))
        self.rescale(stride**-2)
        return self.branches(stride=stride)

    def pool(self):
        window, stride = self.rng.choice((3, 3, 5)), self.rng.randint(1, 2)
        if self.chance(0.5):
            pool = nn.MaxPool2d(window, stride, window // 2)
        else:
            pool = nn.AvgPool2d(window, stride, window // 2, count_include_pad=self.chance(0.5))
        self.rescale(stride**-2)
        return self.joined([pool, self.layer(self.width, self.width, stride=stride)])

    def upsample(self):
        if self.positions > 1600:
            return self.pool()
        self.rescale(4)
        mode = self.rng.choice(("nearest", "bilinear", "bicubic", "pixel_shuffle"))
        if mode == "pixel_shuffle":
            before, after = self.change_width(math.ceil(self.any_width() / 4))
            return nn.Sequential(self.layer(before, 4 * after), nn.PixelShuffle(2))
        corners = None if mode == "nearest" else self.chance(0.4)
        resize = nn.Upsample(scale_factor=2, mode=mode, align_corners=corners)
        return nn.Sequential(resize, self.unit())

    def deconvolve(self):
        if self.positions > 1600:
            return self.strided()
        self.rescale(4)
        before, after = self.change_width()

        def doubling():
            taps, groups = self.rng.randint(2, 5), self.any_groups(before, after)
            layer = nn.ConvTranspose2d(before, after, taps, 2, (taps - 1) // 2, taps % 2, groups)
            return nn.Sequential(layer, nn.ReLU()) if self.chance(0.5) else layer

        return self.joined([doubling(), doubling()]) if self.chance(0.4) else doubling()

    def pyramid(self):
        before, after = self.change_width()
        return blocks.Pyramid(
            fine=self.layer(before, after),
            coarse=self.layer(before, after, stride=2),
            mode=self.rng.choice(("nearest", "bilinear", "bilinear")),
            align_corners=self.chance(0.4),
            join=self.any_join(),
        )

    def squeeze_excite(self):
        unit, hidden = self.unit(), self.rng.choice((1, 4, 6, 16))
        gate = self.rng.choice((nn.Sigmoid, nn.Hardsigmoid))()
        down, up = nn.Conv2d(self.width, hidden, 1), nn.Conv2d(hidden, self.width, 1)
        excite = nn.Sequential(down, nn.ReLU(), up, gate)
        return nn.Sequential(unit, blocks.SqueezeExcite(excite=excite))

    def volume(self):
        width = math.ceil(self.any_width() / 4)
        unit = self.layer(*self.change_width(4 * width))
        pair = [nn.Conv3d(width, width, n, padding=n // 2) for n in (3, self.rng.choice((1, 3)))]
        return nn.Sequential(unit, blocks.AsVolume(inner=self.joined(pair)))

    def attention(self):
        if self.positions > 800:
            return self.strided()
        tokens = Sequences(self.rng, self.widths, self.width)
        return blocks.AsSequence(inner=tokens.attention(alone=True))
