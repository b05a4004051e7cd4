"""A model that transformers has sharded generates on two gloo ranks, and each saves its share."""

import datetime
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from generation_models import assert_generates, prompts, tiny
from harness import stand_in
from ranks import assert_ranks_pass
from transformers.distributed import DistributedConfig

import trtcompile

RANKS, SECONDS = 2, 400


def run_rank(rank, folder):
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), timeout, RANKS, rank)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder, distributed_config=DistributedConfig(tp_size=RANKS))
    fast = trtcompile.compile_generator(model, max_batch_size=2, max_length=16, shapes=[])
    assert fast.report.fallbacks and all("c10d" in op for op in fast.report.fallback_ops)
    assert fast.parts["step"].profile_table.inputs[3].ranges[0][1].max == 1  # of two key heads
    assert not fast.report.copied, fast.report
    fast.save_pretrained(folder / f"rank{rank}")
    loaded = trtcompile.load_generator(folder / f"rank{rank}")
    for ours, theirs in zip(loaded.parts["step"].engines, fast.parts["step"].engines, strict=True):
        stand_in(ours, theirs.artifact.evaluate)
    torch.manual_seed(0)
    request = prompts(5, 2)
    for generator in (fast, loaded):
        assert_generates(generator, load(folder), request, max_new_tokens=4)
    dist.destroy_process_group()


def test_tensor_parallel_generation(tmp_path):
    tiny("qwen3", tie_word_embeddings=True).save_pretrained(tmp_path)
    assert_ranks_pass(__file__, tmp_path, RANKS, SECONDS, CUDA_VISIBLE_DEVICES="")


if __name__ == "__main__":
    run_rank(int(os.environ["RANK"]), Path(sys.argv[1]))
