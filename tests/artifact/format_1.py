"""The model in format_1.trtc.xz, which was compiled and saved with no GPU on torch 2.14.

That file stands for the ones that users hold, so a change to the code never calls for a new one.
"""

import torch
from torch import nn

PROFILES = [
    {"name": "one", "shape": (1, 8)},
    {"name": "many", "min_shape": (2, 8), "opt_shape": (4, 8), "max_shape": (16, 8)},
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", (torch.arange(64.0).reshape(8, 8) % 7 - 3) / 8)
        self.register_buffer("table", torch.arange(8, dtype=torch.float64) / 4)
        self.register_buffer("total", torch.ones(8))

    def forward(self, x, *, scale=1.0):
        hidden = (x @ self.weight).relu() * scale + 1
        rows = torch.arange(x.shape[0] * 2, dtype=torch.float64, device=x.device)[::2, None]
        hidden = (torch.lgamma(hidden).double() * self.table + rows).float()
        self.total.add_(hidden.mean(0))
        return {"y": hidden * 2 + self.total, "rest": (x.shape[0] + 1, None)}
