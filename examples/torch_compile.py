"""Runs a model through torch.compile, with one profile for short inputs and one for long."""

import torch
from torch import nn

import trtcompile
from trtcompile import Input, optimization_profile

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64))
model = model.to(device).eval()

tokens = Input(
    profiles=[
        {"name": "short", "min_shape": (1, 64), "opt_shape": (8, 64), "max_shape": (32, 64)},
        {"name": "long", "min_shape": (16, 64), "opt_shape": (256, 64), "max_shape": (512, 64)},
    ]
)
fast = torch.compile(model, backend="trtcompile", options={"inputs": [tokens]})


def compare(label: str, length: int) -> None:
    x = torch.randn(length, 64, device=device)
    actual, expected = fast(x), model(x)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2)
    print(f"{label}, {length} tokens: at most {(actual - expected).abs().max():.1e} from eager")


with torch.no_grad():
    # Dynamo makes three graphs: for the first length, for any length from 2 on, and for length 1.
    for length in (8, 256, 1):
        compare("warm-up", length)

    compare("no more builds", 100)
    with optimization_profile(fast, "long"):
        compare("pinned", 20)

    try:
        fast(torch.randn(600, 64, device=device))
    except trtcompile.ProfileError as error:
        print(error)

    model[0].weight.data.mul_(2)  # torch keeps no record of an edit through .data
    trtcompile.refresh(model)
    compare("new weights", 100)
