"""Times small models at fixed shapes, and Llamas with a cache, beside every peer."""

import argparse

import torch
import torchvision
from rig import comparison
from rig.processes import Task
from rig.records import Rows
from rig.tables import grid
from rig.workloads import (
    IMAGE,
    FirstOutput,
    Workload,
    bert,
    decoder,
    floats,
    llama,
    profile,
    tokens,
)
from torch import nn

ENGINES = ("torch-tensorrt", "bare", "trtcompile", "trtcompile-python")
STATIC = ("eager", "inductor", "inductor-best", *ENGINES)
BACKENDS = ("trtcompile-backend", "dynamo-alone")
DECODING = ("eager", "inductor-graph", "trtcompile", "trtcompile-one-profile", "trtcompile-int8")


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)
    )


resnet = torchvision.models.resnet50
FIXED = {
    "mlp": Workload(mlp, {"8x64": floats(8, 64)}, STATIC),
    "resnet50-b1": Workload(resnet, {"b1": floats(1, *IMAGE)}, STATIC + BACKENDS),
    "resnet50-b32": Workload(resnet, {"b32": floats(32, *IMAGE)}, STATIC),
    "bert-b1": Workload(bert, {"1x128": tokens(1, 128)}, STATIC + BACKENDS),
    "bert-b32": Workload(bert, {"32x128": tokens(32, 128)}, STATIC),
    "llama": Workload(
        lambda: FirstOutput(llama("135m"), use_cache=False), {"1x16": tokens(1, 16)}, STATIC
    ),
}
PAIR = {
    "bert-pair": Workload(
        bert,
        {"128": tokens(1, 128), "256": tokens(1, 256)},
        ENGINES,
        profiles=(profile(*[(1, 128)] * 3), profile((1, 2), (1, 256), (1, 512))),
        alternate=True,
    )
}
DECODERS = {f"llm-{size}": decoder(size, DECODING, torch.float16) for size in ("135m", "1b")}


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return comparison.tasks(FIXED | PAIR | DECODERS, options)


def fixed(rows: Rows) -> str:
    return comparison.times(rows, FIXED, STATIC)


def decoders(rows: Rows) -> str:
    return comparison.times(rows, DECODERS)


def pair(rows: Rows) -> str:
    return comparison.times(rows, PAIR)


def backend(rows: Rows) -> str:
    tried = {name: x for name, x in FIXED.items() if f"{name}/{BACKENDS[0]}" in rows}
    return comparison.times(rows, tried, ("inductor", *BACKENDS))


def builds(rows: Rows) -> str:
    peers = ("torch-tensorrt", "trtcompile")
    body = ([name, *(rows[f"{name}/{peer}"]["build_s"] for peer in peers)] for name in FIXED)
    return grid(["Seconds", "Torch-TensorRT", "trtcompile, with its checks"], body)


def table(rows: Rows) -> str:
    parts = (part(rows) for part in (fixed, decoders, pair, backend, builds))
    return "\n\n".join(filter(None, parts))
