"""Tiny transformers models whose weights are large enough for positions and masks to matter."""

import torch
import transformers
from harness import DEVICE, RUNTIME, assert_close

from trtcompile import compile_generator

VOCABULARY = 64
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, **_TOKENS}
_SMALL["initializer_range"] = 0.3
_GATED = {"num_key_value_heads": 2, "intermediate_size": 32, **_SMALL}
_TWO = {"num_hidden_layers": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1, 2, 1, 2], "long_factor": [3, 4, 5, 6]}
_SEQ2SEQ = {"d_model": 32, "decoder_start_token_id": 1, "init_std": 0.3, **_TOKENS}
_SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 32))
}

SETTINGS = {
    "llama": _GATED | _TWO,
    "qwen3": {"head_dim": 8, **_GATED},
    "gemma3_text": _GATED
    | _TWO
    | {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    | {"tie_word_embeddings": False},
    "phi3": _GATED
    | {"max_position_embeddings": 256, "original_max_position_embeddings": 64}
    | {"rope_parameters": _LONGROPE},
    "gpt2": _SMALL,
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3, **_SMALL},
    "gpt_neo": _SMALL
    | {"window_size": 5, "attention_types": [[["local"], 1]], "max_position_embeddings": 64}
    | {"num_layers": 1},
    "falcon": {"alibi": True, **_SMALL},
    "qwen3_moe": {"head_dim": 8, **_EXPERTS, **_GATED},
    "lfm2": _GATED | _TWO | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, **_TOKENS}
    | {"decoder_start_token_id": 0, "initializer_factor": 1.5},
    "whisper": _SEQ2SEQ
    | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32}
    | {"begin_suppress_tokens": None},
    "bart": {"max_position_embeddings": 64, **_SEQ2SEQ},
}
_CLASSES = {"t5": "AutoModelForSeq2SeqLM", "bart": "AutoModelForSeq2SeqLM"}
_CLASSES["whisper"] = "AutoModelForSpeechSeq2Seq"


def tiny(name, **changes):
    torch.manual_seed(0)
    settings = SETTINGS.get(name, _GATED) | changes
    config = transformers.AutoConfig.for_model(name, **settings)
    auto = getattr(transformers, _CLASSES.get(name, "AutoModelForCausalLM"))
    return auto.from_config(config).eval().to(DEVICE)


def prompts(*lengths, side="left"):
    """As a tokenizer pads them."""
    lines = [torch.randint(3, VOCABULARY, (length,)) for length in lengths]
    ids = torch.nn.utils.rnn.pad_sequence(lines, batch_first=True, padding_side=side).to(DEVICE)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def request(model, *lengths):
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 8, 20).to(DEVICE, model.dtype)}
    return prompts(*lengths, side="right" if model.config.is_encoder_decoder else "left")


def generator_of(model, shapes, max_batch_size=3, max_length=32, **options):
    """Each part is one engine: one copy of its weights, and no op in PyTorch."""
    limits = {"max_batch_size": max_batch_size, "max_length": max_length, "shapes": shapes}
    fast = compile_generator(model, **limits, runtime=RUNTIME, **options)
    for part in fast.parts.values():
        assert len(part.engines) == 1, part.report
        assert not part.report.fallbacks and not part.report.repairs, part.report
    return fast


def assert_generates(fast, model, given, **settings):
    """The same tokens, scores and logits, and the same use of the random generator."""
    defaults = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    calls, results, draws = fast.parts["step"].serving_stats()["calls"], [], []
    for each in (fast, model):
        torch.manual_seed(1)
        output = each.generate(**given, **defaults | settings)
        results.append({k: x for k, x in output.items() if not isinstance(x, transformers.Cache)})
        draws.append(torch.rand(1, device=DEVICE))
    assert_close(*results)
    assert_close(*draws)
    assert fast.parts["step"].serving_stats()["calls"] > calls and not any(fast.lengths)
    return results[0]["sequences"]
