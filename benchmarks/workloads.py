"""What a workload is, and those that are timed beside every peer. All have random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
import transformers
from torch import nn

from trtcompile import Input
from trtcompile.integrations.huggingface import StaticCacheLM

Call = tuple[torch.Tensor, ...]

#: Without a GPU nothing is timed, but a workload can still be made and compiled.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

LLAMAS = {
    "135m": {"layers": 30, "width": 576, "inner": 1536, "heads": (9, 3), "vocabulary": 49152},
    "1b": {"layers": 16, "width": 2048, "inner": 8192, "heads": (32, 8), "vocabulary": 128256},
    "8b": {"layers": 32, "width": 4096, "inner": 14336, "heads": (32, 8), "vocabulary": 128256},
}
CACHE_SLOTS = 1024


@dataclass(frozen=True)
class Workload:
    create: Callable[[], nn.Module]
    #: By label, what makes the arguments of each call that is timed.
    calls: dict[str, Callable[[], Call]]
    peers: tuple[str, ...]
    #: For the first argument, and any other of its shape. Without them, the one call's shapes.
    profiles: tuple[dict, ...] = ()
    #: Whether to time one of each call in turn as well.
    alternate: bool = False
    dtype: torch.dtype = torch.float16
    #: The calls that are at no profile's optimum. They are shown, but left out of the mean.
    off_optimum: tuple[str, ...] = ()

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


class FirstOutput(nn.Module):
    """A Hugging Face model with one tensor in and one out, which every peer can take."""

    def __init__(self, model: nn.Module, **flags: bool) -> None:
        super().__init__()
        self.model, self.flags = model, flags

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, **self.flags)[0]


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)
    )


def bert() -> nn.Module:
    return FirstOutput(transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False))


def llama(
    layers: int, width: int, inner: int, heads: tuple[int, int], vocabulary: int, **more: Any
) -> nn.Module:
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        vocab_size=vocabulary,
        **{"tie_word_embeddings": True} | more,
    )
    return transformers.LlamaForCausalLM(config)


def floats(*shape: int, dtype: torch.dtype = torch.float16) -> Callable[[], Call]:
    return lambda: (torch.randn(shape, dtype=dtype, device=DEVICE),)


def tokens(*shape: int, start: int | None = None) -> Callable[[], Call]:
    def create() -> Call:
        ids = torch.randint(1000, 30000, shape, device=DEVICE)
        return (ids,) if start is None else (ids, torch.tensor(start, device=DEVICE))

    return create


def lengths(low: int, best: int, high: int) -> dict:
    return {"min_shape": (1, low), "opt_shape": (1, best), "max_shape": (1, high)}


def generation(size: str) -> Workload:
    return Workload(
        lambda: StaticCacheLM(llama(**LLAMAS[size]).eval(), CACHE_SLOTS),
        {"prefill": tokens(1, 128, start=0), "decode": tokens(1, 1, start=128)},
        ("eager", "inductor-graph", "trtcompile", "trtcompile-one-profile", "trtcompile-int8"),
        profiles=(lengths(1, 1, 1), lengths(2, 128, 512)),
    )


ENGINES = ("torch-tensorrt", "bare", "trtcompile", "trtcompile-python")
STATIC = ("eager", "inductor", *ENGINES)
WITH_BACKEND = (*STATIC, "trtcompile-backend", "dynamo-alone")

WORKLOADS = {
    "mlp": Workload(mlp, {"8x64": floats(8, 64)}, STATIC),
    "resnet50-b1": Workload(
        torchvision.models.resnet50, {"": floats(1, 3, 224, 224)}, WITH_BACKEND
    ),
    "resnet50-b32": Workload(torchvision.models.resnet50, {"": floats(32, 3, 224, 224)}, STATIC),
    "bert-b1": Workload(bert, {"": tokens(1, 128)}, WITH_BACKEND),
    "bert-b32": Workload(bert, {"": tokens(32, 128)}, STATIC),
    "llama": Workload(
        lambda: FirstOutput(llama(**LLAMAS["135m"]), use_cache=False),
        {"1x16": tokens(1, 16)},
        STATIC,
    ),
    "bert-pair": Workload(
        bert,
        {"128": tokens(1, 128), "256": tokens(1, 256)},
        ENGINES,
        profiles=(lengths(128, 128, 128), lengths(2, 256, 512)),
        alternate=True,
    ),
    "llm-135m": generation("135m"),
    "llm-1b": generation("1b"),
}
