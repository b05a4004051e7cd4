"""Measures the error of products and convolutions against float64, beside that of eager."""

import argparse
import copy
import functools

import torch
import torchvision
from rig.measures import error
from rig.processes import Task, note
from rig.records import Rows
from rig.tables import grid
from rig.workloads import DEVICE
from torch import nn

import trtcompile

MODELS = {
    "Linear, 1024 features": (lambda: nn.Linear(1024, 1024), (256, 1024)),
    "Linear, 4096 features": (lambda: nn.Linear(4096, 1024), (256, 4096)),
    "3x3 convolution, 512 channels": (lambda: nn.Conv2d(512, 512, 3), (4, 512, 16, 16)),
    "ResNet-50": (torchvision.models.resnet50, (4, 3, 224, 224)),
}
MODES = {"float32": torch.float32, "TF32": torch.float32, "float16": torch.float16}


def measure(name: str) -> None:
    create, shape = MODELS[name]
    for mode, dtype in MODES.items():
        torch.manual_seed(0)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = mode == "TF32"
        x, model = torch.randn(shape, dtype=dtype, device=DEVICE), create().to(DEVICE, dtype).eval()
        exact = copy.deepcopy(model).double()(x.double())
        fast = trtcompile.compile(model, [x], require_full_compilation=True, cache=False)
        note(**{mode: [error(run(x), exact) for run in (fast, model)]})


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {name: Task(functools.partial(measure, name)) for name in MODELS}


def table(rows: Rows) -> str:
    def cell(name: str, mode: str) -> str:
        pair = rows[name].get(mode)
        return "{:.0e} ({:.0e})".format(*pair).replace("e-0", "e-") if pair else ""

    return grid(["", *MODES], ([name, *(cell(name, mode) for mode in MODES)] for name in MODELS))
