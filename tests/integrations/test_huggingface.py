"""A Hugging Face model generates from one engine that updates its cache in place."""

import pytest
import torch
import transformers
from harness import DEVICE, assert_close, compile_model, on_device, ranged

from trtcompile import TrtCompileError
from trtcompile.integrations.huggingface import StaticCacheLM

SMALL = {"num_hidden_layers": 2, "hidden_size": 192, "num_attention_heads": 6, "vocab_size": 100}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 64, **SMALL}
CONFIGS = {
    "llama": transformers.LlamaConfig(**GROUPED),
    "gpt2": transformers.GPT2Config(**SMALL),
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
