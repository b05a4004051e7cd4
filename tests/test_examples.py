"""Every example runs, and those that check themselves fail on a wrong engine."""

import os
import runpy
import socket
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from trtcompile.converters.registry import CONVERTERS

EXAMPLES = Path(__file__).parents[1] / "examples"
TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "vocab_size": 64,
    "initializer_range": 0.1,  # with the default, the layers hardly change the embeddings
}


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def saved(model, folder):
    """Beside a tokenizer that knows single letters, and takes any longer word for one token."""
    words = ["[PAD]", "[UNK]", *string.ascii_letters, *string.digits]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        chat_template="{{ messages[0].content }}",
    ).save_pretrained(folder)
    model.half().save_pretrained(folder)
    return folder


@pytest.fixture
def bert(tmp_path):
    return saved(transformers.BertModel(transformers.BertConfig(**TINY)), tmp_path)


@pytest.fixture
def llama(tmp_path):
    config = transformers.LlamaConfig(num_key_value_heads=1, eos_token_id=None, **TINY)
    return saved(transformers.LlamaForCausalLM(config), tmp_path)


def test_every_example_has_a_test():
    for path in EXAMPLES.glob("*.py"):
        assert any(name.startswith(f"test_{path.stem}") for name in globals()), path


def test_embed_sentences_uses_both_profiles_of_one_engine(run, bert):
    output = run("embed_sentences", "--model", bert)
    for part in ("in 1 engine(s), 0 in PyTorch", "ran on 'query'", "ran on 'passages'"):
        assert part in output
    assert ("us, engine" in output) == torch.cuda.is_available()


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="downloads all-MiniLM-L6-v2")
def test_embed_sentences_finds_the_answer_with_the_real_weights(run):
    assert "chlorophyll" in run("embed_sentences").splitlines()[-1]


@pytest.mark.parametrize("flags", [(), ("--int8",)], ids=["float", "int8"])
def test_generate(run, llama, flags):
    output = run("generate", "--model", llama, "--prompt", "a b c d e", "--tokens", 8, *flags)
    assert len(output.split("\n\n")[1].split()) > 1
    assert "model.generate()" in output


def test_continuous_batching_gives_each_request_its_own_answer(run, llama):
    prompts = ["a b c d e", "f", "g h i"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    lines = run("continuous_batching", "--model", llama, "--tokens", 3, "--prompts", *prompts)
    for prompt, line in zip(prompts, lines.splitlines(), strict=True):
        answer = model.generate(torch.tensor([tokenizer.encode(prompt)]), max_new_tokens=3)[0, -3:]
        assert line == f"{prompt} -> {tokenizer.decode(answer, skip_special_tokens=True)}"


@pytest.mark.parametrize("count", [0, 252])
def test_generate_refuses_to_run_past_the_cache(run, llama, capsys, count):
    with pytest.raises(SystemExit, match="2"):
        run("generate", "--model", llama, "--prompt", "a b c d e", "--tokens", count)
    assert "256 slots together with the prompt's 5 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "model", "op"), [("embed_sentences", "bert", "gelu"), ("generate", "llama", "silu")]
)
def test_a_wrong_engine_fails_the_example(run, request, monkeypatch, name, model, op):
    monkeypatch.setitem(CONVERTERS, getattr(torch.ops.aten, op).default, lambda x, **_: x * -8)
    monkeypatch.setattr("trtcompile.trials.loop._tried", lambda draft: draft.build())  # unchecked
    with pytest.raises(SystemExit, match=r"allowed|differ"):
        run(name, "--model", request.getfixturevalue(model))


def test_torch_compile(run):
    output = run("torch_compile")
    torch.compiler.reset()
    assert output.count("from eager") == 6
    assert "fits no profile" in output


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="downloads all-MiniLM-L6-v2")
def test_embedding_server_batches_concurrent_requests(monkeypatch):
    import httpx
    import uvicorn

    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "embedding_server.py"))
    example["BATCHES"][:], example["LENGTHS"][:] = [1, 4], [16, 32]  # fewer build sooner
    source = "sentence-transformers/all-MiniLM-L6-v2"
    server = uvicorn.Server(uvicorn.Config(example["create_app"](source), log_level="warning"))
    texts = [f"Tides follow the Moon{', and the Sun' * n}." for n in range(7)]
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(8) as pool:
        pool.submit(server.run, [listener])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                sent = [pool.submit(client.post, "/embed", json={"texts": [x]}) for x in texts]
                replies = [request.result() for request in sent]
                assert client.post("/embed", json={"texts": 3}).status_code == 422
                metrics = client.get("/metrics").json()
        finally:
            server.should_exit = True
    batch = transformers.AutoTokenizer.from_pretrained(source)(texts, padding=True)
    eager = example["Embedder"](transformers.AutoModel.from_pretrained(source))
    expected = eager(torch.tensor(batch.input_ids), torch.tensor(batch.attention_mask))
    served = torch.tensor([reply.json()["embeddings"][0] for reply in replies])
    assert (served - expected).norm(dim=1).max() < (1e-2 if torch.cuda.is_available() else 1e-4)
    assert 0 < metrics["calls"] <= len(texts) - (not torch.cuda.is_available())
    assert metrics["stalls"] == 0 and metrics["padding_elements"] > 0
