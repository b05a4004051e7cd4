"""What a workload is, and the models that several benchmarks use. All have random weights."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
import transformers
from torch import nn

import trtcompile
from trtcompile import Input, StaticCacheLM

Call = tuple[torch.Tensor, ...]

#: If set, the depth to which each transformer is cut.
LAYERS_VARIABLE = "BENCHMARK_LAYERS"
#: Without a GPU nothing is timed, but a workload can still be made and compiled.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

LLAMAS = {
    "135m": {"layers": 30, "width": 576, "inner": 1536, "heads": (9, 3), "vocabulary": 49152},
    "1b": {"layers": 16, "width": 2048, "inner": 8192, "heads": (32, 8), "vocabulary": 128256},
    "8b": {"layers": 32, "width": 4096, "inner": 14336, "heads": (32, 8), "vocabulary": 128256},
}
#: In half precision.
LLAMA_GIGABYTES = {"135m": 0.3, "1b": 2.5, "8b": 16}
IMAGE = (3, 224, 224)


@dataclass(frozen=True)
class Workload:
    create: Callable[[], nn.Module]
    #: By label, what makes the arguments of each call that is timed.
    calls: dict[str, Callable[[], Call]]
    peers: tuple[str, ...] = ()
    #: For the first argument, and any other of its shape. Without them, the one call's shapes.
    profiles: tuple[dict, ...] = ()
    #: Whether to time one of each call in turn as well.
    alternate: bool = False
    dtype: torch.dtype = torch.float16
    #: Of its weights, roughly.
    gigabytes: float = 0.3

    @property
    def is_large(self) -> bool:
        return self.gigabytes > 10

    @property
    def is_tuned(self) -> bool:
        return any("tuned" in peer for peer in self.peers)

    def is_odd(self, label: str) -> bool:
        """Whether the call is at no profile's optimum."""
        return label.startswith("odd ")

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return self.create().to(self.dtype).eval()

    def inputs(self, call: Call) -> list[Input | torch.Tensor]:
        varies = [bool(self.profiles) and x.shape == call[0].shape for x in call]
        return [
            Input(profiles=self.profiles, dtype=x.dtype) if is_ranged else x
            for x, is_ranged in zip(call, varies, strict=True)
        ]

    def first_results(self, model: nn.Module, **options: Any) -> Any:
        """Compiles the model, and makes each call once."""
        calls = [make() for make in self.calls.values()]
        fast = trtcompile.compile(model, self.inputs(calls[0]), **options)
        for call in calls:
            fast(*call)
        return fast


def depth(layers: int) -> int:
    return int(os.environ.get(LAYERS_VARIABLE) or layers)


def profile(*corners: tuple[int, ...]) -> dict:
    return dict(zip(("min_shape", "opt_shape", "max_shape"), corners, strict=True))


class FirstOutput(nn.Module):
    """A Hugging Face model with one tensor in and one out, which every peer can take."""

    def __init__(self, model: nn.Module, **flags: bool) -> None:
        super().__init__()
        self.model, self.flags = model, flags

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, **self.flags)[0]


def bert() -> nn.Module:
    config = transformers.BertConfig(num_hidden_layers=depth(12))
    return FirstOutput(transformers.BertModel(config, add_pooling_layer=False))


class PaddedBert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=depth(12)))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.bert(input_ids, attention_mask).last_hidden_state


def llama(size: str, dtype: torch.dtype = torch.float16, **settings: Any) -> nn.Module:
    """It is created in its type, since float32 would take twice the memory for a moment."""
    sizes: Any = LLAMAS[size]
    defaults = {
        "num_hidden_layers": depth(sizes["layers"]),
        "hidden_size": sizes["width"],
        "intermediate_size": sizes["inner"],
        "num_attention_heads": sizes["heads"][0],
        "num_key_value_heads": sizes["heads"][1],
        "vocab_size": sizes["vocabulary"],
        "tie_word_embeddings": size != "8b",
        "max_position_embeddings": 16384,
    }
    config = transformers.LlamaConfig(**defaults | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def floats(*shape: int, dtype: torch.dtype = torch.float16) -> Callable[[], Call]:
    return lambda: (torch.randn(shape, dtype=dtype, device=DEVICE),)


def tokens(*shape: int, start: int | None = None) -> Callable[[], Call]:
    def create() -> Call:
        ids = torch.randint(1000, 30000, shape, device=DEVICE)
        return (ids,) if start is None else (ids, torch.tensor(start, device=DEVICE))

    return create


def padded_tokens(batch: int, length: int) -> Callable[[], Call]:
    """Each sequence fills at least half of its row."""

    def create() -> Call:
        filled = torch.randint(length // 2, length + 1, (batch, 1), device=DEVICE)
        return *tokens(batch, length)(), (torch.arange(length, device=DEVICE) < filled).long()

    return create


def decoder(
    size: str,
    peers: tuple[str, ...] = (),
    dtype: torch.dtype = torch.bfloat16,
    batch: int = 1,
    slots: int = 1024,
    prompt: int = 128,
) -> Workload:
    """A Llama with a static cache, and a profile each for decode and prefill."""
    lengths = [(1, 1, 1), (2, prompt, max(prompt, 512))]
    return Workload(
        lambda: StaticCacheLM(llama(size, dtype), slots, batch),
        {
            f"prefill {prompt}": tokens(batch, prompt, start=0),
            "decode": tokens(batch, 1, start=prompt),
        },
        peers,
        profiles=tuple(profile(*((batch, n) for n in ns)) for ns in lengths),
        dtype=dtype,
        gigabytes=LLAMA_GIGABYTES[size] * (1 if batch * slots <= 1024 else 1.5),
    )


BATCHES = tuple(profile(*((n, *IMAGE) for n in ns)) for ns in [(1, 1, 1), (2, 32, 64)])
#: A fixed profile and a range, with a call at each optimum.
TWO_PROFILES = {
    "bert": Workload(
        bert,
        {"1x128": tokens(1, 128), "16x128": tokens(16, 128)},
        profiles=(profile(*[(1, 128)] * 3), profile((1, 8), (16, 128), (64, 512))),
    ),
    "resnet50": Workload(
        torchvision.models.resnet50,
        {"b1": floats(1, *IMAGE), "b32": floats(32, *IMAGE)},
        profiles=BATCHES,
    ),
}
