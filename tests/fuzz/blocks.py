"""The modules that random models are made of.

They take images [batch, channels, height, width], sequences [batch, time, channels] or rows
[batch, channels]; `dim` is an axis of those. Each is continuous in its float inputs, so that
rounding cannot flip a result.
"""

import torch
import torch.nn.functional as F
from torch import nn


def widened(x):
    """In float32, or in float64 for the exact copy of a model."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


#: Ways to combine two tensors of one shape.
JOINS = {
    "add": lambda a, b, dim: a + b,
    "subtract": lambda a, b, dim: a - b,
    "add_relu": lambda a, b, dim: F.relu(a + b),
    "add_in_float32": lambda a, b, dim: (widened(a) + widened(b)).to(a.dtype),
    "add_flipped": lambda a, b, dim: a + b.flip(dim),
    "add_mean": lambda a, b, dim: a + b.mean(dim, keepdim=True),
    "gate": lambda a, b, dim: a * b.sigmoid(),
    "swiglu": lambda a, b, dim: F.silu(a) * b.tanh(),
    "divide": lambda a, b, dim: a / (1 + b.abs()),
    "maximum": lambda a, b, dim: torch.maximum(a, b),
    "where": lambda a, b, dim: torch.where(a < b, a, b),
    "lerp": lambda a, b, dim: a.lerp(b, 0.25),
    "stack": lambda a, b, dim: torch.stack((a, b)).mean(0),
}

#: Ops along one axis that keep the shape.
ALONG_AXIS = {
    "softmax": lambda x, dim: x.softmax(dim) * 3,
    "log_softmax": lambda x, dim: x.log_softmax(dim) / 4,
    "cumsum": lambda x, dim: (widened(x).cumsum(dim) / 8).tanh().to(x.dtype),
    "flip": lambda x, dim: x.flip(dim),
    "normalize": lambda x, dim: 3 * x / (1 + x.norm(dim=dim, keepdim=True)),
}

REDUCTIONS = {
    "mean": lambda x, dims: x.mean(dims, keepdim=True),
    "amax": lambda x, dims: x.amax(dims, keepdim=True),
    "amin": lambda x, dims: x.amin(dims, keepdim=True),
    "var": lambda x, dims: x.var(dims, correction=0, keepdim=True),
    "logsumexp": lambda x, dims: x.logsumexp(dims, keepdim=True),
}


class Block(nn.Module):
    """Keeps its keyword arguments as attributes, and prints them."""

    #: The names of the model's inputs that `forward` takes after `x`.
    needs = ()

    def __init__(self, **parts):
        super().__init__()
        self.settings = {k: v for k, v in parts.items() if not isinstance(v, nn.Module)}
        for name, part in parts.items():
            setattr(self, name, part)

    def extra_repr(self):
        shown = {k: list(v.shape) if torch.is_tensor(v) else v for k, v in self.settings.items()}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


class Model(Block):
    """Runs `blocks` in turn, and also returns the results of those numbered in `taps`."""

    def forward(self, *inputs):
        named = dict(zip(self.inputs, inputs, strict=True))
        x, outputs = named["x"], []
        for number, block in enumerate(self.blocks):
            x = block(x, *(named[name] for name in getattr(block, "needs", ())))
            if number in self.taps or number == len(self.blocks) - 1:
                outputs.append(x)
        return tuple(outputs)


# Any layout


class Branches(Block):
    def forward(self, x):
        results = [branch(x) for branch in self.branches]
        if self.join == "cat":
            return torch.cat(results, self.dim)
        joined = results.pop()
        for result in results:
            joined = JOINS[self.join](result, joined, self.dim)
        return joined


class TwoInputs(Block):
    needs = ("y",)

    def forward(self, x, y):
        a, b = self.left(x), self.right(y)
        if self.join == "select":  # by an input, which both precisions see alike
            return torch.where(y.narrow(self.dim, 0, 1) > 0, a, b)
        return JOINS[self.join](a, b, self.dim)


class GatedUnit(Block):
    """Joins the two halves of one projection."""

    def forward(self, x):
        both = self.project(x)
        if self.interleaved:
            pairs = both.movedim(self.dim, -1)
            a, b = (pairs[..., first::2].movedim(-1, self.dim) for first in (0, 1))
        else:
            a, b = both.chunk(2, self.dim)
        return JOINS[self.join](a, self.gate(b), self.dim)


class AlongAxis(Block):
    def forward(self, x):
        return ALONG_AXIS[self.op](x, self.dim)


class Recentre(Block):
    """Broadcasts a reduction back over its input."""

    def forward(self, x):
        statistic = REDUCTIONS[self.op](x, self.dims)
        return x * statistic.sigmoid() if self.gated else x - statistic / 2


class PickChannels(Block):
    """Makes `len(order)` channels out of at least as many."""

    def forward(self, x):
        count = len(self.order)
        match self.op:
            case "index_select":
                return x.index_select(self.dim, self.order)
            case "gather":
                last = x.movedim(self.dim, -1)
                return last.gather(-1, self.order.expand(*last.shape[:-1], -1)).movedim(
                    -1, self.dim
                )
            case "topk":
                return x.topk(count, self.dim).values
            case "sort":
                return x.sort(self.dim).values.narrow(self.dim, 0, count)
            case "roll":
                return x.roll(3, self.dim).narrow(self.dim, 0, count)
            case "repeat":
                return x.repeat_interleave(2, self.dim).narrow(self.dim, 1, count)


class Matmul(Block):
    def forward(self, x):
        return x @ self.matrix


class PlainRMSNorm(Block):
    """As language models write it out."""

    def forward(self, x):
        wide = widened(x)
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-2).rsqrt()).to(x.dtype)


class LeftToPyTorch(Block):
    """Splits the model into two engines, by an op that has no converter."""

    OP = "aten.lgamma.default"

    def forward(self, x):
        return (2 + 2 * x.sigmoid()).lgamma()


class Head(Block):
    """Pools an image or a sequence into rows."""

    def forward(self, x):
        return self.classify(REDUCTIONS[self.op](x, self.dims).flatten(1))


# Images


class ChannelsLast(Block):
    def forward(self, x):
        return self.inner(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class SqueezeExcite(Block):
    def forward(self, x):
        return x * self.excite(x.mean((2, 3), keepdim=True))


class Pyramid(Block):
    """Joins a coarse level to a fine one, at the fine one's size."""

    def forward(self, x):
        height, width = x.shape[2:]
        coarse = self.coarse(x)
        if self.mode == "nearest":  # at other ratios, rounding decides which pixel is the nearest
            coarse = F.interpolate(coarse, scale_factor=2)[:, :, :height, :width]
        else:
            coarse = F.interpolate(
                coarse, (height, width), mode=self.mode, align_corners=self.align_corners
            )
        return JOINS[self.join](self.fine(x), coarse, 1)


class AsVolume(Block):
    """Runs `inner` with the channels split into channels and a depth of 4."""

    def forward(self, x):
        return self.inner(x.unflatten(1, (-1, 4))).flatten(1, 2)


class AsSequence(Block):
    """Runs `inner` with each pixel as a token."""

    def forward(self, x):
        return self.inner(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])


# Sequences


class CausalConvolution(Block):
    def forward(self, x):
        reach = self.convolve.dilation[0] * (self.convolve.kernel_size[0] - 1)
        return self.convolve(F.pad(x.mT, (reach, 0))).mT


class AddEmbedding(Block):
    needs = ("ids",)

    def forward(self, x, ids):
        return self.project(x) + self.table(ids)


class Retime(Block):
    def forward(self, x):
        match self.op:
            case "every_other":
                return x[:, ::2]
            case "last":
                return x[:, -1:]
            case "mirror":
                return torch.cat((x, x.flip(1)), 1)


class Bilinear(Block):
    """Products of activations with no softmax between them, as in linear attention."""

    def forward(self, x):
        q, k, v = self.query(x), self.key(x), self.value(x)
        scale = q.shape[-1] ** -0.5
        if self.keys_first:
            return q @ (k.softmax(1).mT @ v) * scale
        scores = torch.einsum("btc,bsc->bts", q, k) * scale
        return (scores.tanh() @ v / 8).tanh()


class Attention(Block):
    """Attends to itself, or to the input `memory`. The input `padding` is true for real tokens."""

    def forward(self, x, *extras):
        extras = dict(zip(self.needs, extras, strict=True))
        source = extras.get("memory", x)
        q, k, v = (
            projected.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for projected in (self.query(x), *self.key_value(source).chunk(2, -1))
        )
        if self.rotary:
            q, k = rotate(q), rotate(k)
        mask, group = self.make_mask(q, k, extras.get("padding")), q.shape[1] // k.shape[1]
        if self.fused:
            causal = self.mask == "causal"
            mixed = F.scaled_dot_product_attention(
                q, k, v, None if causal else mask, is_causal=causal, enable_gqa=group > 1
            )
        else:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
            scores = q @ k.mT * self.head_size**-0.5
            if mask is not None and mask.dtype == torch.bool:
                scores = scores.masked_fill(~mask, -torch.inf)
            elif mask is not None:
                scores = scores + mask
            mixed = scores.softmax(-1) @ v
        return self.output(mixed.transpose(1, 2).flatten(2)) + x

    def make_mask(self, q, k, padding):
        """Every query keeps the first key."""
        if self.mask == "none":
            return None
        if self.mask == "padding":
            return padding[:, None, None]
        if self.mask == "additive_padding":
            return (~padding[:, None, None]).to(q.dtype) * -1e4
        queries, keys = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
        distance = queries[:, None] - keys
        if self.mask == "alibi":
            return (distance.abs().clamp(max=32) / -8).to(q.dtype)
        return distance >= 0 if self.mask == "causal" else (distance.abs() < 4) | (keys == 0)


def rotate(x):
    """Rotary position embedding."""
    a, b = x.chunk(2, -1)
    positions, pairs = (torch.arange(size, device=x.device) for size in a.shape[2:])
    angles = positions[:, None] / (1 + pairs * pairs).to(widened(x).dtype)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat((a * cos - b * sin, a * sin + b * cos), -1)
