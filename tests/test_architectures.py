"""Common architectures, made small, compile to one engine and match eager in two profiles."""

import copy

import pytest
import timm
import torch
import transformers
from backend_harness import lazy
from harness import DEVICE, assert_close, compile_model, on_device, ranged
from torch import nn
from torchvision import models

VOCABULARY = 100
BATCH = (2, 2, 4)

#: An input is its type and its shape in each of two profiles. An axis is a size or (min, opt, max).
TOKENS = (torch.int64, (1, 1), (BATCH, (2, 7, 20)))
TEXT = {"input_ids": TOKENS, "attention_mask": TOKENS}
SOURCE = (torch.int64, (1, (2, 5, 9)), (BATCH, (2, 9, 24)))


def batches(*shape):
    return torch.float32, (1, *shape), (BATCH, *shape)


def images(side):
    return batches(3, side, side)


ANY_IMAGES = (torch.float32, (1, 3, 64, 64), (BATCH, 3, (64, 80, 96), (64, 72, 104)))

ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
LANGUAGE = ENCODER | {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = LANGUAGE | {"num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
SEQ2SEQ = {
    "d_model": 32,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
BACKBONE = {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8}


def hugging_face(name, **settings):
    def create():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings))

    return create


def from_timm(name, **settings):
    return lambda: timm.create_model(name, num_classes=10, **settings)


def deeplab():
    resnet = models.ResNet(
        models.resnet.Bottleneck, [1, 1, 2, 1], replace_stride_with_dilation=[False, True, True]
    )
    backbone = models._utils.IntermediateLayerGetter(resnet, {"layer3": "out"})
    head = models.segmentation.deeplabv3.DeepLabHead(1024, 5, (2, 4))
    return models.segmentation.DeepLabV3(backbone, head)


def detr():
    backbone = transformers.ResNetConfig(**BACKBONE, out_features=["stage2"])
    return hugging_face(
        "DetrForObjectDetection", backbone_config=backbone, num_queries=5, **SEQ2SEQ
    )()


ARCHITECTURES = {
    "ConvNeXt": (
        from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32)),
        {"x": ANY_IMAGES},
    ),
    "EfficientNet": (from_timm("test_efficientnet"), {"x": ANY_IMAGES}),
    "MobileNetV3": (
        lambda: models.mobilenet_v3_small(width_mult=0.25, num_classes=10),
        {"x": images(48)},
    ),
    "DenseNet": (lambda: models.DenseNet(8, (2, 2), 8, num_classes=10), {"x": images(48)}),
    "ShuffleNetV2": (
        lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 24, 32, 48], 10),
        {"x": images(48)},
    ),
    "NFNet": (from_timm("test_nfnet"), {"x": images(48)}),
    "MLP-Mixer": (
        lambda: timm.models.MlpMixer(10, 32, patch_size=8, num_blocks=1, embed_dim=32),
        {"x": images(32)},
    ),
    "Swin": (
        lambda: models.SwinTransformer([4, 4], 16, [2, 1], [2, 2], [4, 4], num_classes=10),
        {"x": images(40)},
    ),
    "DeepLabV3": (deeplab, {"x": ANY_IMAGES}),
    "SegFormer": (
        hugging_face(
            "SegformerForSemanticSegmentation",
            depths=[1] * 4,
            hidden_sizes=[8, 16, 20, 32],
            decoder_hidden_size=16,
        ),
        {"pixel_values": images(64)},
    ),
    "DETR": (detr, {"pixel_values": images(48)}),
    "DINOv2": (
        hugging_face("Dinov2Model", image_size=32, patch_size=8, **ENCODER),
        {"pixel_values": images(48)},
    ),
    "CLIP": (
        hugging_face(
            "CLIPModel",
            text_config=LANGUAGE,
            vision_config=ENCODER | {"image_size": 32, "patch_size": 8},
            projection_dim=16,
        ),
        TEXT | {"pixel_values": images(32)},
    ),
    "RoBERTa": (hugging_face("RobertaModel", **LANGUAGE), TEXT),
    "DeBERTaV2": (
        hugging_face(
            "DebertaV2Model",
            relative_attention=True,
            pos_att_type=["c2p", "p2c"],
            position_buckets=8,
            **LANGUAGE,
        ),
        TEXT,
    ),
    "ModernBERT": (
        hugging_face(
            "ModernBertModel",
            **LANGUAGE
            | {"num_hidden_layers": 2, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
        ),
        TEXT,
    ),
    "T5": (
        hugging_face(
            "T5ForConditionalGeneration",
            vocab_size=VOCABULARY,
            d_model=32,
            d_kv=16,
            d_ff=48,
            num_layers=1,
            num_heads=2,
            use_cache=False,
        ),
        {"input_ids": SOURCE, "attention_mask": SOURCE, "decoder_input_ids": TOKENS},
    ),
    "BART": (
        hugging_face("BartModel", vocab_size=VOCABULARY, use_cache=False, **SEQ2SEQ),
        {"input_ids": SOURCE, "attention_mask": SOURCE, "decoder_input_ids": TOKENS},
    ),
    "Whisper": (
        hugging_face(
            "WhisperForConditionalGeneration",
            vocab_size=VOCABULARY,
            pad_token_id=0,
            num_mel_bins=8,
            max_source_positions=12,
            use_cache=False,
            **SEQ2SEQ,
        ),
        {"input_features": batches(8, 24), "decoder_input_ids": TOKENS},
    ),
    "AST": (
        hugging_face("ASTModel", num_mel_bins=26, max_length=36, **ENCODER),
        {"input_values": batches(36, 26)},
    ),
    "GPT-2": (hugging_face("GPT2LMHeadModel", use_cache=False, **LANGUAGE), TEXT),
    "Qwen3": (hugging_face("Qwen3ForCausalLM", **DECODER), TEXT),
    "Gemma3": (hugging_face("Gemma3ForCausalLM", sliding_window=4, **DECODER), TEXT),
}


def enliven(model):
    """Initializers leave zeros, ones and tiny scales, which would hide a wrong layer."""
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1:
            nn.init.normal_(tensor, std=tensor[0].numel() ** -0.5)
        else:
            nn.init.normal_(tensor, mean=0.0 if "bias" in name else 1.0, std=0.2)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(std=0.2)
            module.running_var.uniform_(0.3, 0.8)
    return model.eval()


def example(name, dtype, axes, corner):
    shape = [size if isinstance(size, int) else size[corner] for size in axes]
    if name == "attention_mask":
        mask = torch.ones(shape, dtype=dtype)
        mask[1:, -3:] = 0
        return mask
    return torch.randn(shape) if dtype.is_floating_point else torch.randint(3, VOCABULARY, shape)


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_one_engine_matches_eager(name):
    create, inputs = ARCHITECTURES[name]
    model = enliven(create()).to(DEVICE)
    declared = {key: ranged(*shapes, dtype=dtype) for key, (dtype, *shapes) in inputs.items()}
    fast = compile_model(model, [], kwarg_inputs=declared)
    for profile, corner in ((0, 1), (1, 1), (1, 2)):
        call = on_device(
            {
                key: example(key, dtype, shapes[profile], corner)
                for key, (dtype, *shapes) in inputs.items()
            }
        )
        expected = model(**call)
        assert_close(fast(**call), expected)
        assert fast.engines[0].active_profile_index == profile
    # Were the rows of a batch alike, the comparison would say little about the early layers.
    first = torch.utils._pytree.tree_leaves(expected)[0]
    assert (first[0] - first[1]).norm() > 3e-3 * first[0].norm()


def in_ci(name, *chosen):
    """All builds would take minutes more, so without a GPU the chosen stand for the rest."""
    return pytest.param(name, marks=() if name in chosen else pytest.mark.gpu)


@pytest.mark.parametrize("name", [in_ci(name, "EfficientNet", "CLIP") for name in ARCHITECTURES])
@torch.no_grad()
def test_a_refit_reaches_every_weight(name):
    create, inputs = ARCHITECTURES[name]
    model, other = create().eval().to(DEVICE), enliven(create()).to(DEVICE)
    call = on_device({k: example(k, dtype, shapes[1], 1) for k, (dtype, *shapes) in inputs.items()})
    fast = compile_model(model, [], kwarg_inputs=call, refittable=True)
    fast.refit(other)
    assert_close(fast(**call), other(**call))


# BART cannot be exported in float16: see below.
@pytest.mark.parametrize(
    "name", [in_ci(name, "ConvNeXt", "Gemma3") for name in ARCHITECTURES if name != "BART"]
)
@torch.no_grad()
def test_float16_is_about_as_exact_as_in_eager(name):
    create, inputs = ARCHITECTURES[name]
    model = enliven(create()).to(DEVICE, torch.float16)
    precise = copy.deepcopy(model).float()

    def cast(dtype, floats):
        return floats if dtype.is_floating_point else dtype

    declared = {
        key: ranged(*shapes, dtype=cast(dtype, torch.float16))
        for key, (dtype, *shapes) in inputs.items()
    }
    fast = compile_model(model, [], kwarg_inputs=declared)
    for profile, corner in ((0, 1), (1, 2)):
        call = {
            key: example(key, dtype, shapes[profile], corner).to(DEVICE, cast(dtype, torch.float16))
            for key, (dtype, *shapes) in inputs.items()
        }
        wide = {key: x.to(cast(x.dtype, torch.float32)) for key, x in call.items()}
        results = map(
            torch.utils._pytree.tree_leaves, (fast(**call), model(**call), precise(**wide))
        )
        for ours, eager, exact in zip(*results, strict=True):
            assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape)
            allowed = max(4 * (eager - exact).norm(), 1e-2 * exact.norm())
            assert (ours - exact).norm() <= allowed


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_check_raises_no_false_alarm_in_half_precision(watch, name, dtype):
    """`compile_model` asserts that nothing was repaired, here and for float32 above."""
    create, inputs = ARCHITECTURES[name]
    declared = {
        key: ranged(*shapes, dtype=dtype if kind.is_floating_point else kind)
        for key, (kind, *shapes) in inputs.items()
    }
    model = enliven(create()).to(DEVICE, dtype)
    if (name, dtype) != ("BART", torch.float16):
        assert compile_model(model, [], kwarg_inputs=declared).engines[0].checked_on
        return
    # It branches on whether its activations overflow, which only torch.compile can follow.
    call = {key: example(key, kind, shapes[0], 1) for key, (kind, *shapes) in inputs.items()}
    with torch.no_grad():
        lazy(model)(**on_device(call))
    reports = [module().report for module in watch.builds if module().engines]
    assert reports and all(
        report.engines[0].checked_on and not report.repairs for report in reports
    )
