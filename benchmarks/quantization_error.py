"""Measures how far each quantized type moves a language model's logits from float32 eager.

Without a GPU, PyTorch runs the ops that the engines are checked against.
"""

import argparse

import torch
from rig.measures import error
from rig.peers import QUANTIZED
from rig.processes import Task, note
from rig.records import Rows
from rig.tables import grid
from rig.workloads import DEVICE
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import trtcompile

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Give me three tips for a long walk in the rain.",
    "What is the capital of France, and what is it known for?",
]
CALIBRATION_PROMPT = "Explain how a bicycle's gears work."
NEW_TOKENS = 48
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = QUANTIZED | {"int4-32": {"weight_dtype": torch.int4, "weight_group_size": 32}}


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, use_cache=False).logits[0]


def measure() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    eager = Logits(model).eval()

    def conversation(prompt: str) -> tuple[torch.Tensor, slice]:
        """Both read eager's own answers, so that one different choice does not change the rest."""
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        ).to(DEVICE)
        ids = model.generate(**chat, max_new_tokens=NEW_TOKENS, do_sample=False)[:, :-1]
        return ids, slice(chat.input_ids.shape[1] - 1, None)

    talks, calibration = list(map(conversation, PROMPTS)), [conversation(CALIBRATION_PROMPT)[0]]
    expected = torch.cat([eager(ids)[answer] for ids, answer in talks])
    tokens = trtcompile.Input(
        min_shape=(1, 2), opt_shape=(1, 96), max_shape=(1, 256), dtype=torch.int64
    )
    for mode, options in MODES.items():
        options = options | {"require_full_compilation": True, "dryrun": DEVICE == "cpu"}
        if "activation_dtype" in options:
            options["calibration_calls"] = calibration
        fast = trtcompile.compile(eager, [tokens], **options)
        actual = torch.cat([fast(ids)[answer] for ids, answer in talks])
        same = (actual.argmax(-1) == expected.argmax(-1)).sum()
        divergence = nn.functional.kl_div(
            actual.log_softmax(-1), expected.log_softmax(-1), reduction="batchmean", log_target=True
        )
        note(**{mode: [error(actual, expected), int(same), len(expected), float(divergence)]})


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {"smollm2": Task(measure, gigabytes=0)}


def table(rows: Rows) -> str:
    found = ((mode, *rows["smollm2"][mode]) for mode in MODES if mode in rows["smollm2"])
    body = ([mode, f"{l2:.1%}", f"{same} of {count}", kl] for mode, l2, same, count, kl in found)
    return grid(["Mode", "Logit error (L2)", "Same top token", "Mean KL divergence"], body)
