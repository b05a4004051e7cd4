"""The wide suite: many kinds of model, most with ranged profiles, beside Inductor at its best."""

import functools
import itertools
from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from workloads import DEVICE, LLAMAS, Call, FirstOutput, Workload, floats, llama, tokens

from trtcompile import StaticCacheLM

PEERS = ("eager", "inductor-best", "trtcompile", "trtcompile-tuned", "trtcompile-tuned-tensorrt")
IMAGE = (3, 224, 224)
#: Shapes at which the ranged workloads are also timed, away from their optimum.
ODD_BATCH, ODD_LENGTH = 13, 77


def profile(*corners: tuple[int, ...]) -> dict:
    return dict(zip(("min_shape", "opt_shape", "max_shape"), corners, strict=True))


def classifier(name: str, dtype: torch.dtype = torch.float16) -> Workload:
    def create() -> nn.Module:
        model = timm.create_model(name)
        # With the initial statistics of batch norm, activations vanish and errors with them.
        torch.optim.swa_utils.update_bn([torch.randn(8, *IMAGE)], model)
        return model

    return Workload(
        create,
        {f"b{size}": floats(size, *IMAGE, dtype=dtype) for size in (1, 32, ODD_BATCH)},
        PEERS,
        profiles=tuple(profile(*((n, *IMAGE) for n in ns)) for ns in [(1, 1, 1), (2, 32, 64)]),
        dtype=dtype,
        off_optimum=(f"b{ODD_BATCH}",),
    )


class PaddedBert(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.bert(input_ids, attention_mask).last_hidden_state


def padded_tokens(batch: int, length: int) -> Callable[[], Call]:
    """Each sequence fills at least half of its row."""

    def create() -> Call:
        filled = torch.randint(length // 2, length + 1, (batch, 1), device=DEVICE)
        return *tokens(batch, length)(), (torch.arange(length, device=DEVICE) < filled).long()

    return create


def encoder(layers: int, best: tuple[int, int], dtype: torch.dtype) -> Workload:
    shapes = {f"{batch}x{n}": (batch, n) for batch, n in (best, (ODD_BATCH, ODD_LENGTH))}
    return Workload(
        functools.partial(PaddedBert, layers),
        {label: padded_tokens(*shape) for label, shape in shapes.items()},
        PEERS,
        profiles=(profile((1, 8), best, (64, 512)),),
        dtype=dtype,
        off_optimum=tuple(shapes)[1:],
    )


def whisper_encoder(layers: int) -> nn.Module:
    """Of Whisper small's sizes."""
    heads = {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
    config = transformers.WhisperConfig(
        d_model=768, encoder_ffn_dim=3072, encoder_layers=layers, decoder_layers=1, **heads
    )
    return FirstOutput(transformers.WhisperModel(config).get_encoder())


class DiffusionBlock(nn.Module):
    """A transformer layer of the sizes that image generators use, with heads of 64."""

    def __init__(self, width: int = 1536) -> None:
        super().__init__()
        self.projections = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.projections(x).unflatten(-1, (-1, 64)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*heads.chunk(3, 1))
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__()
        for _ in range(2):
            self.extend([nn.GroupNorm(32, channels), nn.SiLU(), convolution(channels, channels)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def image_decoder() -> nn.Module:
    """From a latent of 64 pixels a side to an image of 512, as a diffusion model's VAE does."""
    widths = [512, 512, 256, 128]
    model = nn.Sequential(convolution(4, widths[0]))
    for width, narrower in itertools.pairwise(widths):
        model.extend([Residual(width), Residual(width), nn.Upsample(scale_factor=2.0)])
        model.append(convolution(width, narrower))
    return model.extend([Residual(widths[-1]), convolution(widths[-1], 3)])


def decoder(size: str, layers: int | None, batch: int, slots: int, prompt: int) -> Workload:
    def create() -> nn.Module:
        sizes = LLAMAS[size] | {"layers": layers or LLAMAS[size]["layers"]}
        model = llama(**sizes, tie_word_embeddings=size == "1b", max_position_embeddings=slots)
        return StaticCacheLM(model.bfloat16().eval(), slots, batch)

    lengths = [(1, 1, 1), (2, prompt, max(prompt, 512))]
    return Workload(
        create,
        {
            f"prefill {ODD_LENGTH}": tokens(batch, ODD_LENGTH, start=0),
            f"prefill {prompt}": tokens(batch, prompt, start=0),
            "decode": tokens(batch, 1, start=prompt),
        },
        PEERS,
        profiles=tuple(profile(*((batch, n) for n in ns)) for ns in lengths),
        dtype=torch.bfloat16,
        off_optimum=(f"prefill {ODD_LENGTH}",),
    )


def suite(layers: int | None = None) -> dict[str, Workload]:
    """`layers` cuts the text, audio and diffusion transformers to that depth."""
    bfloat16 = torch.bfloat16
    return {
        "resnet": classifier("resnet50"),
        "resnet-fp32": classifier("resnet50", torch.float32),
        "vit": classifier("vit_base_patch16_224"),
        "convnext": classifier("convnext_tiny"),
        "efficientnet": classifier("efficientnet_b0"),
        "swin": classifier("swin_tiny_patch4_window7_224"),
        "bert-ranged": encoder(layers or 12, (16, 128), torch.float16),
        "bert-long": encoder(layers or 12, (32, 512), bfloat16),
        "bert-fp32": encoder(layers or 12, (8, 128), torch.float32),
        "whisper": Workload(
            lambda: whisper_encoder(layers or 12), {"b8": floats(8, 80, 3000)}, PEERS
        ),
        "dit": Workload(
            lambda: nn.Sequential(*(DiffusionBlock() for _ in range(layers or 8))),
            {"2x4096": floats(2, 4096, 1536, dtype=bfloat16)},
            PEERS,
            dtype=bfloat16,
        ),
        "vae": Workload(image_decoder, {"512 px": floats(1, 4, 64, 64)}, PEERS),
        "llama-1b": decoder("1b", layers, batch=1, slots=1024, prompt=128),
        "llama-1b-batch": decoder("1b", layers, batch=16, slots=1024, prompt=128),
        "llama-1b-long": decoder("1b", layers, batch=1, slots=16384, prompt=2048),
        "llama-8b": decoder("8b", layers, batch=1, slots=1024, prompt=512),
    }
