"""Measures how far `weight_dtype=torch.int8` moves a language model's logits from float32 eager."""

import argparse

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import trtcompile

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Give me three tips for a long walk in the rain.",
    "What is the capital of France, and what is it known for?",
]
NEW_TOKENS = 48


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, use_cache=False).logits[0]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().model
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
    eager = Logits(model).eval()
    tokens = trtcompile.Input(
        min_shape=(1, 2), opt_shape=(1, 96), max_shape=(1, 256), dtype=torch.int64
    )
    fast = trtcompile.compile(
        eager, [tokens], weight_dtype=torch.int8, require_full_compilation=True
    )

    # Both read eager's own answers, so that one different choice does not change all that follow.
    pairs = []
    for prompt in PROMPTS:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        ids = model.generate(**chat, max_new_tokens=NEW_TOKENS, do_sample=False)[:, :-1]
        answer = slice(chat.input_ids.shape[1] - 1, None)
        pairs.append((fast(ids)[answer], eager(ids)[answer]))
    actual, expected = map(torch.cat, zip(*pairs, strict=True))

    same = (actual.argmax(-1) == expected.argmax(-1)).sum()
    divergence = nn.functional.kl_div(
        actual.log_softmax(-1), expected.log_softmax(-1), reduction="batchmean", log_target=True
    )
    print(f"runtime               {fast.report.runtime}")
    print(f"relative logit error  {(actual - expected).norm() / expected.norm():.4f}")
    print(f"top-1 agreement       {same} of {len(expected)}")
    print(f"mean KL divergence    {divergence:.4f} nats")


if __name__ == "__main__":
    main()
