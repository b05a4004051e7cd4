"""Measures the error of products and convolutions against float64, beside that of eager."""

import copy

import torch
import torchvision
from torch import nn

import trtcompile

MODELS = {
    "Linear, 1024 features": (lambda: nn.Linear(1024, 1024), (256, 1024)),
    "Linear, 4096 features": (lambda: nn.Linear(4096, 1024), (256, 4096)),
    "3x3 convolution, 512 channels": (lambda: nn.Conv2d(512, 512, 3), (4, 512, 16, 16)),
    "ResNet-50": (torchvision.models.resnet50, (4, 3, 224, 224)),
}
MODES = {"float32": torch.float32, "TF32": torch.float32, "float16": torch.float16}


@torch.no_grad()
def errors(model: nn.Module, x: torch.Tensor) -> list[float]:
    """For trtcompile and eager, the norm of the error as a share of the norm of the result."""
    exact = copy.deepcopy(model).double()(x.double())
    fast = trtcompile.compile(model, [x], require_full_compilation=True, cache=False)
    return [((run(x) - exact).norm() / exact.norm()).item() for run in (fast, model)]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name():40}{'trtcompile':>12}{'eager':>10}")
    for name, (create, shape) in MODELS.items():
        for mode, dtype in MODES.items():
            torch.manual_seed(0)
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = mode == "TF32"
            x = torch.randn(shape, dtype=dtype, device="cuda")
            ours, eager = errors(create().to("cuda", dtype).eval(), x)
            print(f"{name:31}{mode:9}{ours:12.0e}{eager:10.0e}", flush=True)


if __name__ == "__main__":
    main()
