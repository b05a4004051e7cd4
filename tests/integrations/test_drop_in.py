"""A compiled model takes the original's place in the libraries that call it."""

import gc
import os
import weakref

import pytest
import torch
import transformers
from harness import DEVICE, assert_close, compile_model, ranged
from torch import nn

import trtcompile
from trtcompile import Input

TOKENS = ranged(((1, 2, 8), (2, 16, 64)), dtype=torch.int64)
NAMES = ("input_ids", "token_type_ids", "attention_mask")
TEXTS = ["Leaves turn yellow in autumn.", "Tides follow the Moon, twice a day.", "Yes."]

downloads = pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="downloads a model")


def test_plain_attributes_are_kept_and_the_original_is_not():
    class Model(nn.Linear):
        kind = "linear"

        def __init__(self):
            super().__init__(4, 4, dtype=torch.half)
            self.labels, self.parts, self.hook = ["a"], [self.weight], self.extra_repr
            self.register_buffer("device", torch.zeros(()))

        def forward(self, x):
            return super().forward(x.half()) + self.device.add_(1)

    fast = compile_model(model := Model(), [torch.ones(2, 4)])
    assert (fast.kind, fast.labels, fast.in_features, fast.dtype) == (
        "linear",
        ["a"],
        4,
        torch.half,
    )
    assert fast.device is fast.get_buffer("device")
    assert not any(hasattr(fast, name) for name in ("parts", "hook", "weight", "module"))
    original = weakref.ref(model)
    del model
    gc.collect()
    assert original() is None


@downloads
def test_pipeline():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    eager = transformers.pipeline("text-classification", name, device=DEVICE)
    fast = compile_model(eager.model, kwarg_inputs=dict.fromkeys(NAMES, TOKENS))
    assert (fast.config, fast.device, fast.dtype) == (eager.model.config, DEVICE, torch.float32)
    ours = transformers.pipeline(
        "text-classification", fast, tokenizer=eager.tokenizer, device=DEVICE
    )
    for batch_size in (1, 2):
        results = [x(TEXTS, batch_size=batch_size, function_to_apply="none") for x in (ours, eager)]
        assert_close(*(torch.tensor([row["score"] for row in rows]) for rows in results))
    assert fast.serving_stats()["calls"] == 5


@downloads
def test_sentence_transformer():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=str(DEVICE))
    expected = model.encode(TEXTS, convert_to_tensor=True)
    fast = compile_model(model[0].auto_model, kwarg_inputs=dict.fromkeys(NAMES, TOKENS))
    model[0].model = fast
    assert_close(model.encode(TEXTS, convert_to_tensor=True), expected)
    assert fast.serving_stats()["calls"] == 1


def test_a_diffusion_pipeline_at_three_resolutions():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=1,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = diffusers.StableDiffusionPipeline(
        vae.eval(), None, None, unet.eval(), scheduler, None, None, requires_safety_checker=False
    ).to(DEVICE)
    text = torch.randn(1, 5, 8, device=DEVICE)

    def images():
        prompts = {"prompt_embeds": text, "negative_prompt_embeds": -text, "output_type": "pt"}
        return [
            pipe(None, *size, 2, generator=torch.Generator().manual_seed(0), **prompts).images
            for size in [(8, 8), (16, 8), (16, 24)]
        ]

    def latents(batch):
        shapes = {"min_shape": (8, 8), "opt_shape": (16, 16), "max_shape": (24, 24)}
        return Input(**{k: (batch, 4, *v) for k, v in shapes.items()}, multiple_of={2: 8, 3: 8})

    expected, flat = images(), {"return_dict": False}
    inputs = latents(2), torch.tensor(1), torch.cat([text, text])
    pipe.unet = compile_model(unet, inputs, kwarg_inputs=flat)
    vae.decode = trtcompile.compile(
        vae.decode, [latents(1)], kwarg_inputs=flat, require_full_compilation=True
    )
    assert_close(images(), expected)
    assert [x.serving_stats()["calls"] for x in (pipe.unet, vae.decode)] == [6, 3]


def test_a_method_takes_the_place_of_its_original(tmp_path):
    model, x = nn.Linear(4, 4, device=DEVICE), torch.ones(2, 4, device=DEVICE)
    expected = model(x)
    model.forward = trtcompile.compile(model.forward, [x], require_full_compilation=True)
    with trtcompile.optimization_profile(model.forward, 0):
        assert_close(model(x), expected)
    assert model.forward.serving_stats()["calls"] == 1
    trtcompile.save(model.forward, tmp_path / "model.trtc")
    assert trtcompile.load(tmp_path / "model.trtc").engines
