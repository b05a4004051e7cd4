"""Generation with SmolLM2 through transformers' own `generate()`, on one engine."""

import argparse
import sys

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import trtcompile

MAX_LENGTH = 256


def shortfall(model: nn.Module, sequence: torch.Tensor, count: int) -> float:
    """How far below its own best logit the eager model puts any of the last `count` tokens."""
    logits = model(sequence[:, :-1]).logits[:, -count:].float()
    return (logits.amax(-1) - logits.gather(-1, sequence[:, -count:, None])[..., 0]).max().item()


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
    length = encoded.input_ids.shape[1]
    if args.tokens < 1 or length + args.tokens > MAX_LENGTH:  # before the wait for a compilation
        parser.error(
            f"--tokens must be at least 1, and fit into the cache's {MAX_LENGTH} slots "
            f"together with the prompt's {length} tokens"
        )

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    fast = trtcompile.compile_generator(
        model,
        max_length=MAX_LENGTH,
        shapes=[(1, 64, MAX_LENGTH)],  # one prefill shape compiles sooner than the default two
        weight_dtype=torch.int8 if args.int8 else None,
        require_full_compilation=True,
    )
    (engine,) = fast.report.engines
    print(f"One engine of {engine.plan_bytes / 1e6:.0f} MB on the {fast.report.runtime} runtime\n")

    request = {**encoded.to(device), "max_new_tokens": args.tokens, "do_sample": False}
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    sequence = fast.generate(**request, streamer=streamer)

    count = sequence.shape[1] - length
    if sequence.equal(model.generate(**request)):
        print(f"\nAll {count} tokens are those of model.generate().")
        return
    if dtype == torch.float32 and not args.int8:
        sys.exit("The tokens differ from those of model.generate().")
    # Rounding can tip a near tie, and from there on the two texts go their own ways.
    gap, allowed = shortfall(model, sequence, count), 1.0 if args.int8 else 0.1
    print(f"\nThe text differs from model.generate(), by choices within {gap:.2f} of its best.")
    if not gap <= allowed:
        sys.exit(f"That is more than the {allowed} allowed.")


if __name__ == "__main__":
    main()
