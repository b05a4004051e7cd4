"""Greedy generation with SmolLM2: one engine, with a profile for decoding and one for prefill."""

import argparse
import sys

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import trtcompile

CACHE_SLOTS = 256
TOKENS = trtcompile.Input(
    dtype=torch.int64,
    profiles=[
        {"name": "decode", "shape": (1, 1)},
        {"name": "prefill", "min_shape": (1, 2), "opt_shape": (1, 64), "max_shape": (1, 256)},
    ],
)


def generate(step: nn.Module, prompt: torch.Tensor, count: int, stop: list[int]) -> list[int]:
    tokens: list[int] = []
    ids, start = prompt, torch.tensor(0, device=prompt.device)
    for _ in range(count):
        logits = step(ids, start)  # the prompt selects "prefill", and a single token "decode"
        ids, start = logits.argmax(-1, keepdim=True), start + ids.shape[1]
        tokens.append(int(ids))
        if tokens[-1] in stop:
            break
    return tokens


def shortfall(model: nn.Module, prompt: torch.Tensor, tokens: list[int]) -> float:
    """How far below its own best logit the eager model puts any of these tokens."""
    chosen = prompt.new_tensor([tokens])
    logits = model(torch.cat([prompt, chosen[:, :-1]], 1)).logits[:, -len(tokens) :].float()
    return (logits.amax(-1) - logits.gather(-1, chosen[..., None])[..., 0]).max().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--int8", action="store_true", help="store the weights in 8 bits")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float16 if device == "cuda" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chat = [{"role": "user", "content": args.prompt}]
    encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = encoded.to(device).input_ids
    # The engine would drop a write past the end of the cache, and give no error.
    if args.tokens < 1 or prompt.shape[1] + args.tokens > CACHE_SLOTS:
        parser.error(
            f"--tokens must be at least 1, and fit into the cache's {CACHE_SLOTS} slots "
            f"together with the prompt's {prompt.shape[1]} tokens"
        )

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device).eval()
    fast = trtcompile.compile(
        trtcompile.StaticCacheLM(model, CACHE_SLOTS),
        [TOKENS, torch.tensor(0, device=device)],
        weight_dtype=torch.int8 if args.int8 else None,
        require_full_compilation=True,
    )
    (engine,) = fast.engines
    print(f"One engine of {len(engine.plan) / 1e6:.0f} MB on the {fast.report.runtime} runtime\n")

    stop = model.generation_config.eos_token_id
    tokens = generate(fast, prompt, args.tokens, stop if isinstance(stop, list) else [stop])
    print(tokenizer.decode(tokens, skip_special_tokens=True), end="\n\n")

    expected = model.generate(**encoded, max_new_tokens=args.tokens, do_sample=False)
    if tokens == expected[0, prompt.shape[1] :].tolist():
        print(f"All {len(tokens)} tokens are those of model.generate().")
        return
    if dtype == torch.float32 and not args.int8:
        sys.exit("The tokens differ from those of model.generate().")
    # Rounding can tip a near tie, and from there on the two texts go their own ways.
    gap, allowed = shortfall(model, prompt, tokens), 1.0 if args.int8 else 0.1
    print(f"The text differs from model.generate(), by choices within {gap:.2f} of its best logit.")
    if not gap <= allowed:
        sys.exit(f"That is more than the {allowed} allowed.")


if __name__ == "__main__":
    main()
