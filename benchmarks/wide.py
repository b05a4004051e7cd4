"""The wide suite: many kinds of model, most with ranged profiles, beside Inductor at its best."""

import argparse
import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any

import timm
import torch
import torch.nn.functional as F
import transformers
from rig import comparison
from rig.processes import Task
from rig.records import Rows
from rig.tables import Figure, figures, grid, worst
from rig.workloads import (
    BATCHES,
    IMAGE,
    FirstOutput,
    PaddedBert,
    Workload,
    decoder,
    depth,
    floats,
    padded_tokens,
    profile,
    tokens,
)
from torch import nn

INDUCTOR = "inductor-best"
DEFAULT, TUNED, TUNED_TENSORRT = "trtcompile", "trtcompile-tuned", "trtcompile-tuned-tensorrt"
OURS = {DEFAULT: "Default", TUNED: "Tuned", TUNED_TENSORRT: "Tuned, TensorRT alone"}
#: In this order, since each tuned peer goes on from the cache of the one before.
PEERS = (DEFAULT, TUNED_TENSORRT, TUNED, INDUCTOR, "eager")
#: Shapes at which the ranged workloads are also timed, away from their optimum.
ODD_BATCH, ODD_LENGTH = 13, 77


def classifier(name: str, dtype: torch.dtype = torch.float16) -> Workload:
    def create() -> nn.Module:
        model = timm.create_model(name)
        # With the initial statistics of batch norm, activations vanish and errors with them.
        torch.optim.swa_utils.update_bn([torch.randn(8, *IMAGE)], model)
        return model

    sizes = {"b1": 1, "b32": 32, f"odd b{ODD_BATCH}": ODD_BATCH}
    calls = {label: floats(size, *IMAGE, dtype=dtype) for label, size in sizes.items()}
    return Workload(create, calls, PEERS, BATCHES, dtype=dtype)


def encoder(batch: int, length: int, dtype: torch.dtype) -> Workload:
    calls = {
        f"{batch}x{length}": padded_tokens(batch, length),
        f"odd {ODD_BATCH}x{ODD_LENGTH}": padded_tokens(ODD_BATCH, ODD_LENGTH),
    }
    profiles = (profile((1, 8), (batch, length), (64, 512)),)
    return Workload(PaddedBert, calls, PEERS, profiles, dtype=dtype)


def whisper_encoder() -> nn.Module:
    """Of Whisper small's sizes."""
    heads = {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
    config = transformers.WhisperConfig(
        d_model=768, encoder_ffn_dim=3072, encoder_layers=depth(12), decoder_layers=1, **heads
    )
    return FirstOutput(transformers.WhisperModel(config).get_encoder())


class DiffusionBlock(nn.Module):
    """A transformer layer of the sizes that image generators use, with heads of 64."""

    def __init__(self, width: int = 1536) -> None:
        super().__init__()
        self.projections = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.projections(x).unflatten(-1, (-1, 64)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*heads.chunk(3, 1))
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__()
        for _ in range(2):
            self.extend([nn.GroupNorm(32, channels), nn.SiLU(), convolution(channels, channels)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def image_decoder() -> nn.Module:
    """From a latent of 64 pixels a side to an image of 512, as a diffusion model's VAE does."""
    widths = [512, 512, 256, 128]
    model = nn.Sequential(convolution(4, widths[0]))
    for width, narrower in itertools.pairwise(widths):
        model.extend([Residual(width), Residual(width), nn.Upsample(scale_factor=2.0)])
        model.append(convolution(width, narrower))
    return model.extend([Residual(widths[-1]), convolution(widths[-1], 3)])


def language_model(size: str, batch: int = 1, **sizes: Any) -> Workload:
    plain = decoder(size, PEERS, batch=batch, **sizes)
    odd = {f"odd prefill {ODD_LENGTH}": tokens(batch, ODD_LENGTH, start=0)}
    return dataclasses.replace(plain, calls=odd | plain.calls)


SUITE = {
    "resnet": classifier("resnet50"),
    "resnet-fp32": classifier("resnet50", torch.float32),
    "vit": classifier("vit_base_patch16_224"),
    "convnext": classifier("convnext_tiny"),
    "efficientnet": classifier("efficientnet_b0"),
    "swin": classifier("swin_tiny_patch4_window7_224"),
    "bert-ranged": encoder(16, 128, torch.float16),
    "bert-long": encoder(32, 512, torch.bfloat16),
    "bert-fp32": encoder(8, 128, torch.float32),
    "whisper": Workload(whisper_encoder, {"b8": floats(8, 80, 3000)}, PEERS),
    "dit": Workload(
        lambda: nn.Sequential(*(DiffusionBlock() for _ in range(depth(8)))),
        {"2x4096": floats(2, 4096, 1536, dtype=torch.bfloat16)},
        PEERS,
        dtype=torch.bfloat16,
    ),
    "vae": Workload(image_decoder, {"512 px": floats(1, 4, 64, 64)}, PEERS),
    "llama-1b": language_model("1b"),
    "llama-1b-batch": language_model("1b", batch=16),
    "llama-1b-long": language_model("1b", slots=16384, prompt=2048),
    "llama-8b": language_model("8b", prompt=512),
}


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return comparison.tasks(SUITE, options)


def ratios(rows: Rows, suite: Mapping[str, Workload], peer: str, other: str) -> dict[str, float]:
    """By the title of each call at an optimum."""
    return {
        title: comparison.ratio(rows, name, label, peer, other)
        for name, label, title in comparison.calls(suite)
        if not suite[name].is_odd(label)
    }


def summary(found: Mapping[str, float]) -> tuple[float, float, str, str]:
    """The geometric mean, the worst, which that is, and how many were measured."""
    known = {title: ratio for title, ratio in found.items() if not math.isnan(ratio)}
    count = f"{len(known)} of {len(found)}"
    if not known:
        return math.nan, math.nan, "", count
    title = max(known, key=known.__getitem__)
    return statistics.geometric_mean(known.values()), known[title], title, count


def means(other: str, default: Mapping[str, float], tuned: Mapping[str, float]) -> str:
    body = []
    for peer, found in ((DEFAULT, default), (TUNED, tuned)):
        mean, highest, title, count = summary(found)
        cells = (f"{mean:.2f}", f"{highest:.2f} ({title})", count)
        body.append([f"{OURS[peer]} / {other}", *(cells if title else ("not measured", "", ""))])
    has_any = any(row[-1] for row in body)
    return grid(["Time", "Geometric mean", "Worst row", "Rows"], body) if has_any else ""


def headline(rows: Rows) -> str:
    return means("frozen Inductor", *(ratios(rows, SUITE, x, INDUCTOR) for x in (DEFAULT, TUNED)))


def table(rows: Rows) -> str:
    every = comparison.calls(SUITE)
    body = (
        [title, *(comparison.ratio(rows, name, label, peer, INDUCTOR) for peer in OURS)]
        for name, label, title in every
    )
    parts = [
        comparison.times(rows, SUITE),
        grid(["Time / Inductor's", *OURS.values()], body),
        _winners(rows),
        _goals(rows),
    ]
    return "\n\n".join(filter(None, parts))


def _winners(rows: Rows) -> str:
    body = (
        [f"{name}, {x['profile']}", x["candidates"][x["kept"]]["description"], f"{share:.0%}"]
        for name in SUITE
        for x in rows[f"{name}/{TUNED}"].get("tuning", ())
        for share in [x["tensorrt_share"]]
    )
    return grid(["Tuned", "What won", "Of its time, in TensorRT"], body)


def _goals(rows: Rows) -> str:
    found = []
    limits = {DEFAULT: (1.15, None), TUNED: (0.95, 1.05), TUNED_TENSORRT: (None, None)}
    for peer, (for_mean, for_worst) in limits.items():
        mean, highest, _, count = summary(ratios(rows, SUITE, peer, INDUCTOR))
        found.append(Figure(f"{OURS[peer]}: geometric mean of {count} rows", mean, for_mean))
        found.append(Figure(f"{OURS[peer]}: worst row", highest, for_worst))
    for label, is_float32 in (("half precision", False), ("float32", True)):
        names = (name for name, x in SUITE.items() if (x.dtype == torch.float32) == is_float32)
        built = (rows[f"{name}/{DEFAULT}"] for name in names)
        size = worst(x["plan_bytes"] / x["weight_bytes"] for x in built)
        found.append(Figure(f"Largest default plan / weights, {label}", size, 1.15))
    tuned = (rows[f"{name}/{TUNED}"] for name in SUITE if name.startswith("llama"))
    held = worst(x["gpu_bytes"] / x["weight_bytes"] for x in tuned)
    label = "Tuned language models: GPU memory besides cache and scratch / weights"
    return figures(*found, Figure(label, held, 1.15))
