"""Attention matches eager for one query and for several, with every kind of mask."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_matches, check, compile_model, ranged

from trtcompile.artifact.choices import Choices

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)

#: Query and key lengths: decoding, a single key, and the general case.
LENGTHS = [(1, (2, 8, 40)), (1, 1), ((2, 8, 20), (1, 8, 40))]
CALLS = [(1, 33), (1, 1), (7, 12), (20, 3)]


def declare(dtype, lengths=LENGTHS, heads=2):
    query = ranged(*((2, 4, q, 32) for q, _ in lengths), dtype=dtype)
    key = ranged(*((2, heads, k, 32) for _, k in lengths), dtype=dtype)
    return [query, key, key]


def operands(q, k, dtype, heads=2):
    shapes = (2, 4, q, 32), (2, heads, k, 32), (2, heads, k, 32)
    return tuple(torch.randn(shape, dtype=dtype) for shape in shapes)


@dtypes
def test_plain_and_causal_with_grouped_keys(dtype):
    def attend(q, k, v):
        return [
            F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=0.1, enable_gqa=True)
            for causal in (False, True)
        ]

    check(attend, *(operands(*sizes, dtype) for sizes in CALLS), inputs=declare(dtype))


@dtypes
@pytest.mark.parametrize("decodes", [False, True])
def test_masks_with_a_row_that_sees_nothing(dtype, decodes):
    def attend(q, k, v, visible):
        bias = torch.where(visible, 0.5, -torch.inf).to(q.dtype)
        ours = [F.scaled_dot_product_attention(q, k, v, mask) for mask in (visible, bias)]
        # Some of eager's GPU kernels leave such a row undefined, so spell out the zeros.
        return [x * visible.any(-1, keepdim=True) if expected else x for x in ours]

    lengths, calls = (LENGTHS, CALLS) if decodes else (LENGTHS[2:], CALLS[2:])
    masks = ranged(*((2, 1, *pair) for pair in lengths), dtype=torch.bool)
    expected = False
    fast = compile_model(attend, [*declare(dtype, lengths, heads=4), masks])
    expected = True
    for q, k in calls:
        visible = torch.rand(2, 1, q, k) < 0.7
        visible[0, 0, 0] = False
        assert_matches(fast, attend, (*operands(q, k, dtype, heads=4), visible))


@dtypes
def test_other_ranks_head_sizes_and_broadcast_masks(dtype):
    def attend(q, k, v, padding):
        attention = F.scaled_dot_product_attention
        return (
            attention(q, k, v, padding),
            attention(q[0], k[0], v[0]),
            attention(q[..., :4], k[..., :4], v[..., :20]),
            attention(q[..., :20], k[..., :20], v[..., :20], padding[0, 0]),
        )

    padding = torch.arange(9) < torch.tensor([9, 4]).view(2, 1, 1, 1)
    check(attend, (*operands(5, 9, dtype, heads=4), padding))


@dtypes
def test_sharp_scores_and_long_sums_keep_their_precision(dtype):
    q, k, v = operands(4, 2048, dtype, heads=4)
    check(F.scaled_dot_product_attention, (q * 2, k, v), (q * 0, k, v + 3))


@dtypes
def test_grouped_keys_in_a_long_cache_with_gaps(dtype):
    def attend(q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    lengths, slots = [(1, 512), ((2, 8, 20), 512)], torch.arange(512)
    masks = ranged(*((2, 1, *pair) for pair in lengths), dtype=torch.bool)
    fast = compile_model(attend, [*declare(dtype, lengths), masks])
    for rows in (1, 7):
        for span in (slots < 30, (slots > 200) & (slots < 330), slots % 500 < 9):
            visible = span & (torch.rand(2, 1, rows, 512) < 0.8)
            assert_matches(fast, attend, (*operands(rows, 512, dtype), visible))


@pytest.mark.parametrize("mask", [(2, 1, 5, 9), (2, 4, 5, 9), (4, 1, 9), (2, 1, 1, 9), (5, 9)])
def test_grouped_keys_with_each_shape_of_mask(mask):
    def attend(q, k, v, bias):
        masks = bias, (bias > 0) | (torch.arange(9, device=q.device) == 0)
        return [F.scaled_dot_product_attention(q, k, v, x, enable_gqa=True) for x in masks]

    check(attend, (*operands(5, 9, torch.half), torch.randn(mask).half()))


@pytest.mark.parametrize("batches", [[1, 64], [1, (2, 64, 65)], [(64, 64, 70)]], ids=str)
@pytest.mark.parametrize("form", ["repeated", "grouped"])
def test_one_query_keeps_large_scores_exact_on_few_and_on_many_shared_heads(batches, form):
    def attend(q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    def shapes(batch, rows):
        return (batch, 4, rows, 16), *[(batch, 2, 256, 16)] * 2, (batch, 1, rows, 256)

    sizes, types = [*((n, 1) for n in batches), (2, 6)], [*[torch.bfloat16] * 3, torch.bool]
    by_input = zip(*(shapes(*x) for x in sizes), strict=True)
    inputs = [ranged(*x, dtype=dtype) for x, dtype in zip(by_input, types, strict=True)]
    fast = compile_model(attend, inputs, choices=Choices({("attention.one_query_heads", ""): form}))
    for batch, rows in sizes:
        q, k, v, mask = map(torch.randn, shapes(batch if type(batch) is int else batch[2], rows))
        if DEVICE.type == "cuda":  # the reference runtime rounds the scores that a kernel fuses
            q[..., 0], k[..., 0] = 32, 32
        assert_matches(fast, attend, (q.bfloat16(), k.bfloat16(), v.bfloat16(), mask > 0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [4, 13, 20])
@pytest.mark.parametrize("by_hand", [False, True], ids=["fused", "by hand"])
def test_a_head_size_that_is_no_multiple_of_8(dtype, size, by_hand):
    def attention(x, memory):
        q, k, v = (y.unflatten(-1, (6, size)).transpose(1, 2) for y in (x, *memory.chunk(2, -1)))
        if by_hand:
            return (q @ k.mT * 0.125).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v)

    check(attention, tuple(torch.randn(2, 16, 6 * size * n, dtype=dtype) for n in (1, 2)))


def test_one_query_and_one_key():
    check(lambda x: F.scaled_dot_product_attention(x, x, x).relu(), (torch.randn(1, 1, 1, 8),))


def test_a_causal_mask_is_not_stored_in_the_plan():
    x = torch.randn(1, 1, 2048, 16).half()
    fast = check(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (x,))
    assert len(fast.engines[0].plan) < 2048 * 2048 // 4


@pytest.mark.parametrize("heads", [2, 32], ids=["grouped", "plain"])
def test_the_unfilled_blocks_of_a_cache_are_skipped(heads):
    def attend(q, k, v, start):
        slots, rows = (torch.arange(x.shape[2], device=q.device) for x in (k, q))
        visible = slots.view(1, 1, 1, -1) <= (rows + start).view(1, 1, -1, 1)
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    q, k, v = (torch.randn(1, *x, 64).half() for x in [(32, 128), *[(heads, 1024)] * 2])
    fast = check(attend, *((q, k, v, torch.tensor(start)) for start in (0, 300, 896)))
    assert b"__myl_Cums" in fast.engines[0].plan  # the kernel that lists the visible blocks


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "profiles",
    [[(3, (2, 12, 32))], [(1, (2, 12, 32)), ((1, 2, 4), (2, 24, 256))]],
    ids=["alone", "beside a long profile"],
)
def test_layers_share_a_short_padding_mask(dtype, profiles):
    def attend(x, mask):
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x.flip(-1), x * 2, mask[:, None, None])
        return x

    def call(batch, length):
        mask = torch.arange(length) < torch.randint(1, length, (batch, 1))
        return torch.randn(batch, 2, length, 32).to(dtype) / 2, mask

    calls = [call(profiles[0][0], length) for length in (2, 12, 17, 32)]
    calls += [call(3, 200)] * (len(profiles) - 1)
    tokens = ranged(*((batch, 2, length, 32) for batch, length in profiles), dtype=dtype)
    check(attend, *calls, inputs=[tokens, ranged(*profiles, dtype=torch.bool)])


@pytest.mark.parametrize("queries", [[1], [(1, 1, 30)], [1, (1, 30, 30)], [1, (2, 8, 30)]], ids=str)
def test_a_batch_of_single_causal_queries(queries):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    call = tuple(torch.randn(4, 1, n, 64).half() for n in (1, 16, 16))
    each = (queries, *[[16] * len(queries)] * 2)
    inputs = [ranged(*((4, 1, n, 64) for n in sizes), dtype=torch.half) for sizes in each]
    check(attend, call, inputs=inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("as_image", [False, True], ids=["tokens", "image"])
def test_channels_first_after_attention(dtype, as_image):
    class Block(torch.nn.ModuleList):
        def forward(self, x, memory):
            heads = (y.unflatten(-1, (2, 8)).transpose(1, 2) for y in (x, memory, memory.flip(1)))
            mixed = F.scaled_dot_product_attention(*heads)
            y = self[1](self[2](x + self[0](mixed.transpose(1, 2).flatten(2))))
            return y.unflatten(1, (8, 8)).permute(0, 3, 1, 2) if as_image else y.transpose(1, 2)

    layers = [torch.nn.Linear(16, 16), torch.nn.Linear(16, 64), torch.nn.LayerNorm(16)]
    model = Block(layers).to(dtype)
    calls = [tuple(torch.randn(n, length, 16).to(dtype) for length in (64, 4)) for n in (2, 3, 4)]
    inputs = [ranged(((2, 3, 4), length, 16), dtype=dtype) for length in (64, 4)]
    check(model, *calls, inputs=inputs, verify=False)
