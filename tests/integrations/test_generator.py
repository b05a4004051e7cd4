"""A generator is called like its model, serves rows at different positions, and can be saved."""

import threading

import pytest
import torch
import transformers
from generation_models import VOCABULARY, assert_generates, generator_of, prompts, tiny
from harness import DEVICE, RUNTIME, assert_close, stand_in
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import trtcompile
from trtcompile import OutOfRangeError, ProfileError, TrtCompileError
from trtcompile.integrations.generation.shapes import Feed, Planner, default_shapes

SHAPES = [(1, 1, 16), (1, 8, 16), (4, 4, 24)]


@pytest.fixture(scope="module")
def model():
    return tiny("llama").requires_grad_(False)


@pytest.fixture(scope="module")
def compiled(model, tmp_path_factory):
    options = {"refuse_new_shapes": True, "debug_dir": tmp_path_factory.mktemp("debug")}
    fast = generator_of(model, SHAPES, max_batch_size=4, **options)
    fast.warmup()  # after which any other shape would raise
    return fast


@pytest.fixture
def fast(compiled):
    yield compiled
    compiled.release()


class Collector:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


def test_the_engine_writes_the_cache_in_place_and_never_rotates_it(fast, model):
    step = fast.parts["step"]
    assert step.artifact.program.is_one_engine and not fast.report.copied
    graph = next(step.placement.options.debug_dir.rglob("*engine_0.graph.txt")).read_text()
    assert graph.count("trtcompile.rotate_rows") == 2 * 2 + 1  # the new keys and values, the mask
    assert not list(fast.parameters()) and isinstance(fast, type(model))
    assert str(fast).startswith("LlamaForCausalLM(compiled, max_batch_size=4, max_length=32")


def test_attention_reads_the_least_span_that_holds_the_tokens(fast):
    before = fast.parts["step"].serving_stats()["calls_by_profile"]
    fast.generate(**prompts(9), min_new_tokens=10, max_new_tokens=10)
    after = fast.parts["step"].serving_stats()["calls_by_profile"]
    used = {name: after[name] - before[name] for name in after}
    assert used == {"1x1x16": 1 + 7, "1x8x16": 1, "4x1x32": 2, "4x4x24": 0}


@pytest.mark.parametrize(
    "how",
    [
        {"max_new_tokens": 21},  # to the last slot
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "output_scores": True},
        {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2, "use_cache": False},
        {"num_beams": 2, "num_return_sequences": 2, "output_scores": True},
        {"num_beams": 2, "do_sample": True, "cache_implementation": "static"},
        {"stopping_criteria": [lambda ids, _: ids[:, -1] % 3 == 0], "do_sample": True},
    ],
    ids=lambda how: "-".join(how),
)
def test_generate_is_that_of_transformers(fast, model, how):
    assert_generates(fast, model, prompts(11, 3), **how)


def test_rows_end_apart_and_a_streamer_sees_no_extra_step(fast, model):
    request = prompts(4, 7, 2) | {"max_new_tokens": 9}
    plain = model.generate(**request)
    ends = [int(plain[row, 7 + step]) for row, step in enumerate((1, 4, 2))]
    ours, theirs = Collector(), Collector()
    actual = fast.generate(**request, eos_token_id=ends, streamer=ours)
    assert actual.equal(model.generate(**request, eos_token_id=ends, streamer=theirs))
    assert ours.seen == theirs.seen and actual.shape[1] < plain.shape[1] and 0 in actual[:, -1]


def test_a_pipeline_takes_it(fast, model):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", padding_side="left"
    )
    ours, theirs = (
        transformers.pipeline("text-generation", each, tokenizer=tokenizer, device=DEVICE)(
            ["w5 w9 w30", "w7"], batch_size=2, max_new_tokens=4, do_sample=False
        )
        for each in (fast, model)
    )
    assert ours == theirs and len(ours[0][0]["generated_text"].split()) > 3


def test_a_plain_call_gives_the_logits_of_every_token(fast, model):
    ids = prompts(4, 4)["input_ids"]
    with torch.inference_mode():
        assert_close(fast(ids).logits, model(ids).logits)
    assert_close(fast(ids, logits_to_keep=2).logits, model(ids).logits[:, 2:])
    with pytest.raises(TrtCompileError, match="mask is a list"):
        fast(ids, attention_mask=[[1] * 4] * 2)


def test_threads_take_turns(fast, model):
    requests, results = [prompts(5), prompts(3, 8)], {}

    def serve(index):
        results[index] = fast.generate(**requests[index], max_new_tokens=4)

    threads = [threading.Thread(target=serve, args=(index,)) for index in range(2)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert all(results[i].equal(model.generate(**requests[i], max_new_tokens=4)) for i in range(2))


def test_rows_are_admitted_and_retired_between_steps(fast, model):
    held = {row: [] for row in range(4)}
    schedule = [{2: 9}, {0: 3, 2: 1}, {3: 17, 1: 1}, {3: 1, 0: 1, 2: 6}, {3: 14}, {0: 5, 2: 1}]
    for turn, counts in enumerate([*schedule, {3: 2, 1: 1}]):
        if turn == len(schedule):
            fast.release([3])
            held[3] = []
        new = [torch.randint(VOCABULARY, (count,)).tolist() for count in counts.values()]
        for row, tokens, logits in zip(counts, new, fast.step(new, counts), strict=True):
            held[row] += tokens
            assert_close(logits, model(torch.tensor([held[row]], device=DEVICE)).logits[0, -1])
        assert fast.lengths == [len(tokens) for tokens in held.values()]


def test_what_a_sequence_leaves_cannot_reach_the_next(fast, model):
    fast.step([[5] * 9, [6] * 9], [0, 2])
    for x in fast._decoder.rows.tensors.values():
        x[::2, :, :9] = torch.nan
    fast.release([0, 2])
    assert_generates(fast, model, prompts(2, 3, 2), max_new_tokens=2)


def test_a_bad_request_raises_before_anything_is_written(fast, model):
    ids, calls = prompts(4)["input_ids"], fast.parts["step"].serving_stats()["calls"]
    for kind, message, request in [
        (ProfileError, "5 rows.*max_batch_size is 4", prompts(*[2] * 5)),
        (ProfileError, "6 rows", prompts(2, 2) | {"num_beams": 3}),
        (ProfileError, "31 tokens and 2 new ones pass max_length", prompts(31)),
        (OutOfRangeError, "Token 64", {"input_ids": ids * 0 + VOCABULARY}),
        (TrtCompileError, "padding_side = 'left'", prompts(4, 2, side="right")),
        (TrtCompileError, "position_ids", {"input_ids": ids, "position_ids": ids}),
        (TrtCompileError, "output_attentions", {"input_ids": ids, "output_attentions": True}),
        (TrtCompileError, "guidance_scale", {"input_ids": ids, "guidance_scale": 2.0}),
        (TrtCompileError, "assisted", {"input_ids": ids, "prompt_lookup_num_tokens": 2}),
        (TrtCompileError, "cache|past", {"input_ids": ids, "past_key_values": model(ids)[1]}),
    ]:
        with pytest.raises(kind, match=message):
            fast.generate(**request, max_new_tokens=2)
    assert fast.parts["step"].serving_stats()["calls"] == calls
    fast.step(ids, [1])
    for message, *arguments in [
        ("Row 1 holds 4 tokens, and 29 more", [[5], [5] * 29], [0, 1]),
        ("Name each row once", [[5], [5]], [1, 1]),
        ("within 0..3", [[5]], [4]),
        ("2 rows for 1 inputs", [[5]], [0, 1]),
        ("one or more token", [[5], []]),
        ("one or more token", [5, 6]),
        (r"shape \[rows, tokens\]", ids[0]),
        ("Token -1", [[-1]]),
    ]:
        with pytest.raises(TrtCompileError, match=message):
            fast.step(*arguments)
    with pytest.raises(TrtCompileError, match=r"in use.*release\(\)"):
        fast.generate(ids, max_new_tokens=2)
    assert fast.lengths == [0, 4, 0, 0]
    fast.release(1)
    with pytest.raises(ZeroDivisionError):
        fast.generate(ids, max_new_tokens=2, logits_processor=[lambda ids, scores: 1 / 0])
    assert_generates(fast, model, prompts(4), max_new_tokens=2)


def test_bad_arguments_of_compile_generator(model):
    for message, subject, options in [
        ("not a LlamaModel", model.model, {}),
        ("max_batch_size must be an integer", model, {"max_batch_size": 0}),
        ("max_length must be an integer", model, {"max_length": "64"}),
        ("list of .rows, tokens, span.", model, {"shapes": [(1, 2)]}),
        (r"shapes holds \(1, 9, 8\)", model, {"shapes": [(1, 9, 8)]}),
        ("Did you mean 'verify'", model, {"verfy": True}),
        ("Use max_batch_size", model, {"batch_size": 2}),
    ]:
        with pytest.raises(TrtCompileError, match=message):
            trtcompile.compile_generator(subject, **options)


def test_it_is_saved_and_loaded_without_the_model(fast, model, tmp_path):
    with pytest.raises(TrtCompileError, match="not a folder with a step"):
        trtcompile.load_generator(tmp_path)
    with pytest.raises(TrtCompileError, match="save_pretrained"):
        trtcompile.save(fast, tmp_path / "model.trtc")
    fast.save_pretrained(tmp_path / "saved")
    loaded = trtcompile.load_generator(tmp_path / "saved", runtime=RUNTIME, refuse_new_shapes=False)
    stand_in(loaded.parts["step"].engines[0], fast.parts["step"].engines[0].artifact.evaluate)
    assert (loaded.max_batch_size, loaded.max_length, loaded.dtype) == (4, 32, model.dtype)
    assert_generates(loaded, model, prompts(6, 2))
    with pytest.raises(TrtCompileError, match="types are fixed"):
        loaded.half()


@pytest.mark.gpu
def test_decoding_waits_for_the_gpu_only_behind_a_queued_step(fast):
    tokens = [[5], [6]]  # on the host at first, and then on the GPU
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            tokens = fast.step(tokens, [2, 0]).argmax(-1, keepdim=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert fast.lengths == [4, 0, 4, 0] and fast.parts["step"].serving_stats()["replays"]


@pytest.mark.gpu
def test_a_release_on_one_stream_precedes_a_step_on_another(fast, model):
    ids = prompts(5)["input_ids"]
    expected = model(ids).logits[:, -1]
    fast.step(ids)
    with torch.cuda.stream(slow := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        fast.release()
    fast.step(ids[:, :4])
    slow.synchronize()
    assert_close(fast.step(ids[:, 4:]), expected)


def test_a_longer_cache_adds_shapes_and_changes_none_of_the_first():
    short, long = (default_shapes(16, length) for length in (1024, 16384))
    assert (len(short), len(long)) == (15, 27)
    assert {x for x in short if x.span == 512} == {x for x in long if x.span == 512}
    planner = Planner(long, is_recurrent=False)
    assert [x.shape for x in planner.calls({0: Feed(0, 512)})] == [(1, 512, 512)]
    assert [x.shape for x in planner.calls({0: Feed(128, 1)})] == [(1, 1, 512)]
    together = planner.calls(dict.fromkeys(range(16), Feed(0, 128)))
    assert [x.shape for x in together] == [(16, 128, 512)]


@settings(max_examples=100)
@given(st.integers(1, 20), st.integers(4, 3000), st.booleans(), st.data())
def test_any_request_is_fed_whole_in_compiled_shapes(rows, length, is_recurrent, data):
    shapes, feeds = default_shapes(rows, length), {}
    for row in data.draw(st.sets(st.integers(0, rows - 1), min_size=1, max_size=4)):
        held = data.draw(st.integers(0, length - 1))
        feeds[row] = Feed(held, data.draw(st.integers(1, min(length - held, 700))))
    lengths = {row: feed.held for row, feed in feeds.items()}
    for shape, first, counts, left in Planner(shapes, is_recurrent).calls(feeds):
        assert shape in shapes and 0 <= first <= rows - shape.rows
        for row, count in counts.items():
            assert first <= row < first + shape.rows and 0 < count <= shape.tokens
            assert not (is_recurrent and lengths[row] and count < shape.tokens)
            lengths[row] += count
            assert lengths[row] <= shape.span and lengths[row] + left == sum(feeds[row])
    assert lengths == {row: sum(feed) for row, feed in feeds.items()}
