"""Semantic search with all-MiniLM-L6-v2: one engine, tuned for a query and for passages."""

import argparse
import statistics
import sys
import time

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

import trtcompile

QUERY = "Why do leaves change colour in autumn?"
PASSAGES = [
    "A sourdough starter needs fresh flour and water every day while it is kept warm.",
    "Tides follow the Moon, whose gravity pulls harder on the near side of the Earth.",
    "As the days shorten, trees break down their chlorophyll, and the yellow pigments show.",
    "A hash table finds a key in constant time on average, if few keys collide.",
    "Many songbirds fly south at night in the autumn, and steer by the stars.",
    "Painters mix blue and yellow to get green, and add white to make a colour paler.",
    "The night train leaves at ten, and you change in Vienna the next morning.",
    "Bread goes stale faster in a fridge, because its starch crystallizes in the cold.",
]

# Each call takes the first profile that holds its (sentences, tokens).
TOKENS = trtcompile.Input(
    dtype=torch.int64,
    profiles=[
        {"name": "query", "min_shape": (1, 2), "opt_shape": (1, 12), "max_shape": (1, 32)},
        {"name": "passages", "min_shape": (1, 2), "opt_shape": (8, 24), "max_shape": (64, 256)},
    ],
)


class Embedder(nn.Module):
    """The mean of a sentence's token vectors, scaled to unit length."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        vectors = self.encoder(input_ids, attention_mask).last_hidden_state.float()
        return nn.functional.normalize((vectors * attention_mask[..., None]).sum(1))


def microseconds(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> float:
    times = []
    for _ in range(120):
        start = time.perf_counter()
        model(*inputs)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[20:]) * 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder"
    )
    source = parser.parse_args().model

    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    tolerance = 1e-2 if on_gpu else 1e-4
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = Embedder(AutoModel.from_pretrained(source, dtype=dtype)).to(device).eval()

    fast = trtcompile.compile(model, [TOKENS, TOKENS], require_full_compilation=True)
    print(fast.report, end="\n\n")

    embeddings = []
    for sentences in ([QUERY], PASSAGES):
        batch = tokenizer(sentences, padding=True, return_tensors="pt").to(device)
        inputs = batch.input_ids, batch.attention_mask
        embeddings.append(fast(*inputs))
        profile = TOKENS.profiles[fast.engines[0].active_profile_index]["name"]
        distance = (embeddings[-1] - model(*inputs)).norm(dim=1).max().item()
        print(f"{tuple(batch.input_ids.shape)} ran on {profile!r}, {distance:.1e} from eager")
        if not distance <= tolerance:
            sys.exit(f"That is more than the {tolerance} allowed.")
        if on_gpu:
            eager, engine = microseconds(model, inputs), microseconds(fast, inputs)
            print(f"  eager {eager:.0f} us, engine {engine:.0f} us: {eager / engine:.1f}x")

    query, passages = embeddings
    similarity, best = (passages @ query[0]).max(0)
    print(f"\nQuery: {QUERY}\nBest passage ({similarity:.2f}): {PASSAGES[best]}")


if __name__ == "__main__":
    main()
