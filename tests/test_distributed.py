"""A tensor-parallel model on two ranks matches eager, with engines between its collectives."""

import datetime
import os
import sys

import torch
import torch.distributed as dist
from harness import assert_close, ranged
from ranks import assert_ranks_pass
from torch import nn
from torch.distributed import _functional_collectives as functional

import trtcompile

RANKS = 2
SECONDS = 120


class Sharded(nn.Module):
    """One rank's share of a stack of MLPs, each followed by a collective of another kind."""

    def __init__(self, blocks, rank):
        super().__init__()
        self.ups = nn.ParameterList(up.chunk(RANKS, 1)[rank].clone() for up, _ in blocks)
        self.downs = nn.ParameterList(down.chunk(RANKS)[rank].clone() for _, down in blocks)

    def forward(self, x):
        part = (x @ self.ups[0]).relu() @ self.downs[0]
        dist.all_reduce(part)
        x = x + part
        x = x + functional.all_reduce(
            (x @ self.ups[1]).relu() @ self.downs[1], "sum", dist.group.WORLD
        )
        hidden = (x @ self.ups[2]).relu()
        pieces = [torch.empty_like(hidden) for _ in range(RANKS)]
        dist.all_gather(pieces, hidden)
        return torch.cat(pieces, 1).tanh()


def whole(x, blocks):
    for up, down in blocks[:2]:
        x = x + (x @ up).relu() @ down
    return (x @ blocks[2][0]).relu().tanh()


@torch.no_grad()
def run_rank(rank, rendezvous):
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", rendezvous, timeout, RANKS, rank)
    torch.manual_seed(0)
    blocks = [(torch.randn(4, 6) / 2, torch.randn(6, 4) / 2) for _ in range(3)]
    model = Sharded(blocks, rank)
    # Reaching size 1 makes compile itself run the collectives, which every rank must do alike.
    fast = trtcompile.compile(model, [ranged((1, 4), ((2, 4, 8), 4))], min_block_size=1)
    assert len(fast.engines) == 4, fast.report
    assert all("c10d" in op for op in fast.report.fallback_ops), fast.report
    for rows in (1, 8, 3):
        x = torch.randn(rows, 4)
        assert_close([fast(x), model(x)], [whole(x, blocks)] * 2)
    dist.destroy_process_group()


def test_tensor_parallel_model(tmp_path):
    assert_ranks_pass(__file__, (tmp_path / "rendezvous").as_uri(), RANKS, SECONDS)


if __name__ == "__main__":
    run_rank(int(os.environ["RANK"]), sys.argv[1])
