"""One mechanism serves every family of models, and refuses by name those that it gets wrong."""

import gc
import weakref

import pytest
import torch
import transformers
from generation_models import SETTINGS, assert_generates, generator_of, prompts, request, tiny
from harness import assert_close, compile_model, on_device

from trtcompile import TrtCompileError, compile_generator


@pytest.mark.parametrize("name", [name for name in SETTINGS if name not in ("llama", "bart")])
def test_a_padded_batch_and_then_another_request_match_eager(name):
    model = tiny(name)
    fast = generator_of(model, [(3, 4, 16)], verify=None if torch.cuda.is_available() else False)
    assert fast.report.copied == (("cache['conv_0_0']",) if name == "lfm2" else ())
    assert_generates(fast, model, request(model, 11, 3, 6))
    assert_generates(fast, model, request(model, 5), num_beams=2, output_logits=False)
    if name == "lfm2":  # its state may take in no padding, and must outlast a row's idle steps
        ids = prompts(12)["input_ids"]
        fast.step([ids[0, :3], [5]], [2, 0])
        fast.step([[7] * 5])
        assert_close(fast.step(ids[:, 3:], 2), model(ids).logits[:, -1].detach())
    if name == "t5":
        given = request(model, 9, 4)
        fast.encode(given["input_ids"], [2, 0], given["attention_mask"])
        with pytest.raises(TrtCompileError, match="Row 1 has no input yet"):
            fast.step([[0]], [1])
        expected = model(**given, decoder_input_ids=on_device(torch.tensor([[0, 9]] * 2))).logits
        assert_close(fast.step([[0, 9]] * 2, [2, 0]), expected[:, -1].detach())
    if name == "qwen3_moe":  # the model is as it was, and nothing keeps its weights alive
        assert model.config.to_dict() == tiny(name).config.to_dict()
        assert "trtcompile" not in str(model.get_experts_implementation())
        weights = [weakref.ref(x.untyped_storage()) for x in model.parameters()]
        del model
        gc.collect()
        assert not any(weight() is not None for weight in weights)


@pytest.mark.parametrize(
    ("name", "changes", "length", "problem"),
    [
        (
            "bart",
            {},
            32,
            "BartForConditionalGeneration.*logits differ",
        ),  # one position for all rows
        ("llama", {"sliding_window": 20}, 32, "LlamaForCausalLM.*logits differ"),  # not in its mask
        ("phi3", {}, 65, r"Phi3ForCausalLM.*\(longrope\) changes beyond 64 tokens"),
        ("gpt_neo", {}, 65, "GPTNeoForCausalLM has only 64 positions"),
        ("openai-gpt", {}, 32, "OpenAIGPTLMHeadModel.*does not keep its state"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(name, changes, length, problem):
    with pytest.raises(TrtCompileError, match=problem):
        compile_generator(tiny(name, **changes), max_length=length)


def test_the_grouped_matmuls_of_experts_convert_without_a_generator():
    model, ids = tiny("qwen3_moe"), prompts(7)["input_ids"]
    fast = compile_model(model, [ids], kwarg_inputs={"use_cache": False}, verify=False)
    assert_close(fast(ids, use_cache=False).logits, model(ids).logits.detach())


def test_the_compile_config_of_transformers_takes_the_backend(watch):
    model, given = tiny("qwen3"), prompts(7) | {"max_new_tokens": 3}
    how = transformers.CompileConfig(backend="trtcompile")
    how._compile_all_devices = True
    actual = model.generate(**given, cache_implementation="static", compile_config=how)
    assert len(watch.runs) == 2 and actual.equal(model.generate(**given))
