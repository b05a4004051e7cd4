"""A server's loop: requests join and leave a running batch between steps."""

import argparse
import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trtcompile

PROMPTS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Name a prime number.",
    "Write a line about autumn.",
    "What is two plus two?",
]


class Request(NamedTuple):
    number: int
    prompt: list[int]
    answer: list[int]


def serve(fast: Any, prompts: list[list[int]], most: int, stops: set[int]) -> Iterator[Request]:
    """Yields each request as it ends."""
    waiting = collections.deque(Request(i, prompt, []) for i, prompt in enumerate(prompts))
    running: dict[int, Request] = {}  # by row
    while waiting or running:
        free = [row for row in range(fast.max_batch_size) if row not in running]
        if admitted := {row: waiting.popleft() for row in free[: len(waiting)]}:
            running |= admitted
            feeds = {row: request.prompt for row, request in admitted.items()}
        else:
            feeds = {row: request.answer[-1:] for row, request in running.items()}
        tokens = fast.step(list(feeds.values()), rows=list(feeds)).argmax(-1).tolist()
        for row, token in zip(feeds, tokens, strict=True):
            answer = running[row].answer
            answer.append(token)
            if token in stops or len(answer) == most or fast.lengths[row] == fast.max_length:
                fast.release(row)
                yield running.pop(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--prompts", nargs="+", default=PROMPTS)
    parser.add_argument("--rows", type=int, default=2, help="how many requests run at once")
    parser.add_argument("--tokens", type=int, default=24, help="the most for one request")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float16 if device == "cuda" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    # One row's prefill, beside the decode step of all rows that every generator has.
    fast = trtcompile.compile_generator(
        model, max_batch_size=args.rows, max_length=256, shapes=[(1, 64, 256)]
    )
    del model  # the engine holds the weights
    fast.warmup()

    chats = [[{"role": "user", "content": text}] for text in args.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    ends = fast.generation_config.eos_token_id
    for request in serve(fast, prompts, args.tokens, {*ends} if isinstance(ends, list) else {ends}):
        text = tokenizer.decode(request.answer, skip_special_tokens=True)
        print(f"{args.prompts[request.number]} -> {text}")


if __name__ == "__main__":
    main()
