"""Public architectures with random weights and few layers, and two profiles for each."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import timm
import torch
import transformers
from torch import nn

#: An axis is a size, or its (min, opt, max).
Axes = tuple[int | tuple[int, int, int], ...]
#: For each keyword of `forward`, its type and its axes in each profile.
Inputs = dict[str, tuple[torch.dtype, tuple[Axes, Axes]]]

VOCABULARY = 128

#: A small model from each of `timm.list_modules()`.
TIMM = """
beit_base_patch16_224 halonet26t repvgg_a0 cait_xxs24_224 coat_tiny convit_tiny convmixer_768_32
convnext_atto cpubone_nano crossvit_tiny_240 csatv2 cs3darknet_s cspnext_tiny davit_tiny
deepseek_vit_412m deit_tiny_patch16_224 densenet121 dla34 dpn68 edgenext_xx_small
efficientformer_l1 efficientformerv2_s0 efficientnet_b0 efficientvim_m1 efficientvit_b0
efficientvit_m0 emo_1m eva02_tiny_patch14_224 fasternet_t0 fastvit_t8 focalnet_tiny_lrf
gcvit_xxtiny gemma4_vit_167m ghostnet_050 hardcorenas_a hgnet_tiny hiera_tiny_224 sam2_hiera_tiny
hrnet_w18_small iformer_t inception_next_atto inception_resnet_v2 inception_v3 inception_v4
lcnetv2_small levit_128s lowformer_b0 mambaout_femto maxvit_pico_rw_256 caformer_s18
gmlp_ti16_224 mobilenetv3_small_050 mobilenetv5_base mobilevit_xxs mvitv2_tiny
naflexvit_base_patch16_gap nasnetalarge nest_tiny nextvit_small nf_regnet_b0 pit_ti_224
pnasnet5large pvt_v2_b0 qwen3_vit_88m rdnet_tiny regnety_002 repghostnet_050 repvit_m0_9
res2net50_26w_4s resnest14d resnet18 resnetv2_18 rexnet_100 selecsls42 legacy_seresnet18
sequencer2d_s shvit_s1 skresnet18 starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224
swinv2_tiny_window8_256 swinv2_cr_tiny_224 tiny_vit_5m_224 tinynext_m tnt_s_patch16_224 tresnet_m
twins_svt_small vgg11 visformer_tiny vit_tiny_patch16_224 vit_tiny_r_s16_p8_224
vit_relpos_small_patch16_224 samvit_base_patch16_224 vitamin_small_224 volo_d1_224 vovnet39a
legacy_xception xception41 xcit_nano_12_p8_224
"""


def batches(*axes: Any, dtype: torch.dtype = torch.float16) -> tuple[torch.dtype, Any]:
    return dtype, ((1, *axes), ((2, 4, 8), *axes))


_TOKENS = batches((8, 24, 64), dtype=torch.int64)
_TEXT = {"input_ids": _TOKENS, "attention_mask": _TOKENS}
_TARGET = {"decoder_input_ids": batches((2, 12, 32), dtype=torch.int64)}
_IMAGE = {"pixel_values": batches(3, 224, 224)}

#: The auto class, the inputs, and the `model_type`s of transformers that take them.
TRANSFORMERS = (
    (
        "AutoModel",
        _TEXT,
        "albert bert convbert deberta deberta-v2 distilbert electra esm mobilebert modernbert "
        "mpnet roberta roformer xlm-roberta",
    ),
    (
        "AutoModelForCausalLM",
        _TEXT,
        "bloom cohere falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode gpt_neox gptj granite llama "
        "mistral mixtral olmo2 opt phi phi3 qwen2 qwen3 qwen3_moe stablelm starcoder2",
    ),
    ("AutoModelForSeq2SeqLM", _TEXT | _TARGET, "bart marian mt5 pegasus t5"),
    ("AutoModel", _IMAGE, "beit convnextv2 deit dinov2 segformer swin vit yolos"),
    ("AutoModel", _TEXT | _IMAGE, "clip siglip"),
    ("AutoModel", {"input_values": batches((4000, 8000, 16000))}, "hubert wav2vec2"),
    ("AutoModel", {"input_features": batches(80, 3000)} | _TARGET, "whisper"),
)

#: Replaces each of these settings that a configuration has as a number.
_SMALL = {
    name: value
    for value, names in {
        1: "bos_token_id decoder_start_token_id cls_token_id",
        2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers "
        "num_key_value_heads num_experts_per_tok eos_token_id sep_token_id",
        0: "pad_token_id",
        4: "num_attention_heads encoder_attention_heads decoder_attention_heads num_experts "
        "num_local_experts",
        16: "head_dim d_kv rotary_dim",
        64: "hidden_size word_embed_proj_dim projection_size",
        96: "intermediate_size moe_intermediate_size encoder_ffn_dim decoder_ffn_dim d_ff ffn_dim",
        VOCABULARY: "vocab_size decoder_vocab_size",
    }.items()
    for name in names.split()
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "position_embedding_type": "rotary"},
    "mobilebert": {"true_hidden_size": 32, "intra_bottleneck_size": 32, "embedding_size": 32},
    "roformer": {"embedding_size": 64},
    "swin": {"depths": [2, 2, 2, 2]},
    "yolos": {"image_size": [224, 224]},
}


class Architecture(NamedTuple):
    library: str
    create: Callable[[], tuple[nn.Module, Inputs]]


def architectures() -> dict[str, Architecture]:
    found = {
        name: Architecture("timm", functools.partial(_from_timm, name)) for name in TIMM.split()
    }
    for auto, inputs, names in TRANSFORMERS:
        for name in names.split():
            create = functools.partial(_from_transformers, auto, name, inputs)
            found[name] = Architecture("transformers", create)
    return found


def _from_timm(name: str) -> tuple[nn.Module, Inputs]:
    model = timm.create_model(name, num_classes=10)
    _drop_repeated_blocks(model)
    return model, {"x": batches(*model.pretrained_cfg["input_size"])}


def _drop_repeated_blocks(model: nn.Module) -> None:
    """Leaves two of each run of equal blocks, since those of Swin and others alternate."""

    def kind(child: tuple[str, nn.Module]) -> Any:
        return type(child[1]), [x.shape for x in child[1].parameters()]

    for name, container in list(model.named_modules()):
        # The members of other lists are often parallel branches, whose number is fixed.
        is_stack = isinstance(container, nn.ModuleList) and name.endswith("blocks")
        if is_stack or type(container).forward is nn.Sequential.forward:
            for _, run in itertools.groupby(list(container.named_children()), kind):
                for surplus, _ in list(run)[2:]:
                    delattr(container, surplus)
            if is_stack:
                del container[:0]  # numbers the rest from 0 again


def _from_transformers(auto: str, name: str, inputs: Inputs) -> tuple[nn.Module, Inputs]:
    default = transformers.AutoConfig.for_model(name)
    settings = {} if name in ("convnextv2", "segformer", "swin") else _small(default)
    config = transformers.AutoConfig.for_model(name, **settings | _SETTINGS.get(name, {}))
    return getattr(transformers, auto).from_config(config), inputs


def _small(config: Any) -> dict[str, Any]:
    held = vars(config)
    names = {config.attribute_map.get(name, name): value for name, value in _SMALL.items()}
    parts = {name: _small(held[name]) for name in config.sub_configs if held.get(name)}
    return parts | {name: value for name, value in names.items() if type(held.get(name)) is int}
