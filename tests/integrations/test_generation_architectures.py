"""One mechanism serves every family of models, and refuses by name those that it gets wrong."""

import gc
import weakref

import pytest
import torch
import transformers
from generation_models import SETTINGS, assert_generates, generator_of, prompts, request, tiny
from harness import assert_close, compile_model, on_device

from trtcompile import TrtCompileError, compile_generator
from trtcompile.artifact.ops import update_rows
from trtcompile.integrations.generation import cache_view, modules
from trtcompile.integrations.generation.rows import Rows
from trtcompile.integrations.generation.self_check import example_call
from trtcompile.integrations.generation.shapes import StepShape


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


@pytest.mark.parametrize("name", ["llama", "t5", "whisper"])
@torch.no_grad()
def test_every_write_fits_the_cache_and_every_row_is_aligned(name, monkeypatch):
    """TensorRT requires both. Here rows idle, and the padding of a call passes max_length."""
    ends = []

    def checked(cache, new, starts):
        ends.append(int(starts.max()) + new.shape[2])
        assert starts.min() >= 0 and ends[-1] <= cache.shape[2] and cache[0].nbytes % 256 == 0
        return update_rows(cache, new, starts)

    for module in (cache_view, modules):
        monkeypatch.setattr(module, "update_rows", checked)
    model, shapes = tiny(name), [StepShape(3, 1, 15), StepShape(3, 6, 15)]
    step = modules.Step(model, example_call(model, torch.Generator()))
    rows = Rows(step, shapes, step.layout(shapes), model.device)
    for count in (13, 2):
        rows.feed(torch.ones(3, count, dtype=torch.int64), [count] * 3, range(3))
    rows.rehearse()
    assert 13 + 6 in ends


@torch.no_grad()
def test_a_recurrent_state_survives_padding_chunks_and_idle_steps():
    """In PyTorch. An engine writes such a state as it does LFM2's, and takes long to build."""
    sizes = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_d_ssm": 64}
    model = tiny("falcon_h1", head_dim=8, mamba_chunk_size=4, **sizes)
    step = modules.Step(model, example_call(model, torch.Generator()))
    shapes = [StepShape(2, 1, 16), StepShape(2, 4, 16)]
    rows = Rows(step, shapes, step.layout(shapes), model.device)
    assert "recurrent_0_0" in rows.tensors
    ids = prompts(12, 12)["input_ids"]
    rows.feed(ids[:1, :7], [7], [0])
    assert_close(rows.feed(ids[1:, :3], [3], [1]), model(ids[1:, :3]).logits[:, -1])
    assert_close(rows.feed(ids[:1, 7:], [5], [0]), model(ids[:1]).logits[:, -1])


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
