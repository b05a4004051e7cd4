"""A Hugging Face model generates from one engine that updates its cache in place."""

import pytest
import torch
import transformers
from harness import DEVICE, assert_close, compile_model, on_device, ranged

from trtcompile import TrtCompileError
from trtcompile.integrations.huggingface import StaticCacheLM

pytestmark = pytest.mark.filterwarnings("error:.*past_key_values:FutureWarning")

SMALL = {"num_hidden_layers": 2, "hidden_size": 192, "num_attention_heads": 6, "vocab_size": 100}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 64, **SMALL}
CONFIGS = {
    "llama": transformers.LlamaConfig(**GROUPED),
    "gpt2": transformers.GPT2Config(**SMALL),
    "opt": transformers.OPTConfig(ffn_dim=64, word_embed_proj_dim=192, **SMALL),
    "sliding": transformers.MistralConfig(sliding_window=8, **GROUPED),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in CONFIGS), ("llama", torch.float16)],
    ids=str,
)
def test_prefill_and_32_decode_steps_match_the_model_without_a_cache(name, dtype):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval().to(DEVICE, dtype)
    tokens = ranged((1, 1), (1, (2, 8, 16)), dtype=torch.int64)
    fast = compile_model(StaticCacheLM(model, 64), [tokens, torch.tensor(0)])
    (engine,) = fast.engines
    assert sum(output.updates is not None for output in engine.spec.outputs) == 4
    assert fast.artifact.program.is_one_engine  # nothing copies the caches

    for prompt, steps in ((11, 32), (5, 2)):  # the second sequence reuses the cache
        ids = on_device(torch.randint(100, (1, prompt + steps)))
        with torch.no_grad():
            expected = model(ids, use_cache=False).logits
        for start, end in zip([0, *range(prompt, prompt + steps)], range(prompt, 99), strict=False):
            assert_close(
                fast(ids[:, start:end], on_device(torch.tensor(start))), expected[:, end - 1]
            )
            assert engine.active_profile_index == (start == 0)


def test_a_model_without_a_cache_is_refused():
    with pytest.raises(TrtCompileError, match="BertModel does not keep keys and values"):
        StaticCacheLM(transformers.BertModel(transformers.BertConfig(**SMALL)), 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_the_check_accepts_a_right_model_and_leaves_no_trace(name, dtype):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).to(DEVICE, dtype)
    random_state = torch.get_rng_state()
    for max_length in (1, 7, 2000):  # GPT-2 has fewer positions than the last
        wrapper = StaticCacheLM(model, max_length, batch_size=2)
        assert not any(buffer.any() for buffer in wrapper.layers.buffers())
    assert wrapper.training and all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_model_that_takes_the_end_of_the_cache_for_its_position_is_refused(dtype):
    config = transformers.GPTNeoConfig(
        num_layers=2,
        num_heads=2,
        hidden_size=32,
        vocab_size=64,
        window_size=16,
        attention_types=[[["global", "local"], 1]],
    )
    with pytest.raises(TrtCompileError, match=r"cannot run GPTNeoForCausalLM.*at position 3"):
        StaticCacheLM(transformers.GPTNeoForCausalLM(config).to(DEVICE, dtype), 32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_model_whose_window_is_only_in_its_own_cache_is_refused(dtype):
    config = transformers.LlamaConfig(**GROUPED)
    config.sliding_window = 500  # its cache drops older entries, and its mask knows nothing of that
    model, lengths = transformers.LlamaForCausalLM(config).to(DEVICE, dtype), []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: (
            lengths.append(args[0].shape[1]) if type(module) is type(model) else None
        )
    ):
        StaticCacheLM(model, 500)
        with pytest.raises(
            TrtCompileError, match=r"cannot run LlamaForCausalLM.*at position 5\d\d"
        ):
            StaticCacheLM(model, 512)
    assert max(lengths) < 10  # it took no long prompt to find out
