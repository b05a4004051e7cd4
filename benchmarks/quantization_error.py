"""Measures how far each quantized type moves a language model's logits from float32 eager."""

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
CALIBRATION_PROMPT = "Explain how a bicycle's gears work."
NEW_TOKENS = 48
MODES = {
    "int8": {"weight_dtype": torch.int8},
    "fp8": {"weight_dtype": torch.float8_e4m3fn},
    "fp8-activations": {"activation_dtype": torch.float8_e4m3fn},
    "int4": {"weight_dtype": torch.int4},
    "int4-32": {"weight_dtype": torch.int4, "weight_group_size": 32},
}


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
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--dryrun", action="store_true", help="round alike, but run in PyTorch")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    eager = Logits(model).eval()

    def conversation(prompt: str) -> tuple[torch.Tensor, slice]:
        """Both read eager's own answers, so that one different choice does not change the rest."""
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        ids = model.generate(**chat, max_new_tokens=NEW_TOKENS, do_sample=False)[:, :-1]
        return ids, slice(chat.input_ids.shape[1] - 1, None)

    talks, calibration = list(map(conversation, PROMPTS)), [conversation(CALIBRATION_PROMPT)[0]]
    expected = torch.cat([eager(ids)[answer] for ids, answer in talks])
    tokens = trtcompile.Input(
        min_shape=(1, 2), opt_shape=(1, 96), max_shape=(1, 256), dtype=torch.int64
    )
    print("| Mode | Logit error (L2) | Same top token | Mean KL divergence |")
    for mode in args.modes:
        options = MODES[mode] | {"require_full_compilation": True, "dryrun": args.dryrun}
        if "activation_dtype" in options:
            options["calibration_calls"] = calibration
        fast = trtcompile.compile(eager, [tokens], **options)
        actual = torch.cat([fast(ids)[answer] for ids, answer in talks])
        same = (actual.argmax(-1) == expected.argmax(-1)).sum()
        divergence = nn.functional.kl_div(
            actual.log_softmax(-1), expected.log_softmax(-1), reduction="batchmean", log_target=True
        )
        error = (actual - expected).norm() / expected.norm()
        print(f"| {mode} | {error:.1%} | {same} of {len(expected)} | {divergence:.4f} |")
        del fast


if __name__ == "__main__":
    main()
