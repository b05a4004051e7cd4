"""A model whose weights the compiler changes in many ways, and other weights for any model."""

import copy

import torch
from harness import DEVICE, compile_model, ranged
from torch import nn


class Mixed(nn.Module):
    """Has a folded norm, joined projections, a tie, a learned scalar and an unread weight."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(24, 32)
        self.conv, self.norm = nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32)
        self.q, self.k, self.v = nn.Linear(32, 32), nn.Linear(32, 32, bias=False), nn.Linear(32, 32)
        self.head, self.unread = nn.Linear(32, 24, bias=False), nn.Linear(2, 2)
        self.head.weight = self.table.weight
        self.temperature = nn.Parameter(torch.tensor(2.0))
        for bias in (self.q.bias, self.v.bias):  # equal constants are merged, unless refittable
            nn.init.zeros_(bias)

    def forward(self, ids):
        x = self.norm(self.conv(self.table(ids).mT)).mT
        x = torch.erf(self.q(x) * self.k(x)) + self.v(x)
        return self.head(x) / self.temperature


def retrained(model):
    """A copy in which every float of the state dict has another value."""
    other = copy.deepcopy(model)
    for x in other.state_dict().values():
        if x.is_floating_point():
            x.copy_(torch.where(x == 0, 0.1, x) * (0.5 + torch.rand_like(x)))
    return other


def tokens(length=5):
    return torch.randint(24, (2, length), device=DEVICE)


def refittable(model=None, **options):
    model = (model or Mixed()).eval().to(DEVICE)
    inputs = [ranged((2, (2, 5, 9)), dtype=torch.int64)]
    return model, compile_model(model, inputs, refittable=True, **options)
