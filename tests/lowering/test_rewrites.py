"""Each rewrite fires where it should, nowhere else, and changes no result."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import check, ranged
from torch import nn

from trtcompile.compiler import pipeline

aten = torch.ops.aten


@pytest.fixture
def rewritten(monkeypatch):
    """After a compilation, gives the calls of an op that the rewrites left."""
    graphs, lower = [], pipeline.lower
    monkeypatch.setattr(pipeline, "lower", lambda *args: graphs.append(lower(*args)) or graphs[-1])
    return lambda op: graphs[-1].find_nodes(op="call_function", target=op)


class Branches(nn.Module):
    def __init__(self, combine, *layers):
        super().__init__()
        self.combine, self.layers = combine, nn.ModuleList(layers)

    def forward(self, x):
        return self.combine(x, *self.layers)


@pytest.mark.parametrize(
    ("combine", "left"),
    [
        (lambda x, conv, norm: norm(conv(x)), 0),
        (lambda x, conv, norm: norm(y := conv(x)) + y, 1),
        (lambda x, conv, norm: norm(conv(x[0])), 1),  # unbatched, so axis 1 is not the channels
    ],
)
def test_batch_norm_folds_into_the_convolution_before_it(rewritten, combine, left):
    norm = nn.BatchNorm1d(4)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    check(Branches(combine, nn.Conv1d(3, 4, 2), norm).eval(), (torch.randn(2, 3, 5),))
    assert len(rewritten(aten.batch_norm.default)) == left


@pytest.mark.parametrize(
    ("combine", "products"),
    [
        (lambda x, a, b, c: (a(x), b(x).view(-1), c(x)), 1),  # c has no bias
        (lambda x, a, b, c: (a(x), b(x), a(x + 1)), 3),  # a's weights would be stored twice
    ],
)
def test_projections_of_one_input_are_joined(rewritten, combine, products):
    model = Branches(combine, nn.Linear(4, 3), nn.Linear(4, 5), nn.Linear(4, 2, bias=False))
    check(model, *((torch.randn(n, 4),) for n in (1, 3)), inputs=[ranged(((1, 2, 3), 4))])
    assert len(rewritten(aten.linear.default)) == products


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [5, (1, 4, 8)], ids=["fixed", "varying"])
def test_joined_half_projections_add_their_biases_in_float32(rewritten, dtype, rows):
    layers = nn.Linear(16, 8), nn.Linear(16, 24)
    model = Branches(lambda x, a, b: (a(x), b(x)), *layers).to(dtype)
    check(model, (torch.randn(5, 16, dtype=dtype),), inputs=[ranged((rows, 16), dtype=dtype)])
    (product,) = rewritten(aten.linear.default)
    assert [user.meta["val"].dtype for user in product.users] == [torch.float32]


@pytest.mark.parametrize("biases", list(itertools.product([True, False], repeat=3)), ids=str)
def test_half_projections_are_joined_whichever_have_a_bias(rewritten, biases):
    layers = [nn.Linear(8, 8, bias=bias) for bias in biases]
    model = Branches(lambda x, q, k, v: q(x) * k(x) + v(x), *layers).half()
    check(model, (torch.randn(4, 8).half(),))
    assert len(rewritten(aten.linear.default)) == 1


@pytest.mark.parametrize(
    ("repeat", "heads"),
    [
        (lambda x: x.repeat_interleave(3, 1), 2),
        (lambda x: x[:, :, None].expand(1, 2, 3, 5, 16).reshape(1, 6, 5, 16), 2),
        (lambda x: x[:, None].expand(1, 3, 2, 5, 16).reshape(1, 6, 5, 16), 6),  # another order
    ],
)
def test_attention_takes_keys_unrepeated(rewritten, repeat, heads):
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v))

    check(model, tuple(torch.randn(1, n, 5, 16) for n in (6, 2, 2)))
    (attention,) = rewritten(aten.scaled_dot_product_attention.default)
    assert attention.args[1].meta["val"].shape[1] == heads


@pytest.mark.parametrize(
    ("shape", "diagonal", "causal"),
    [((4, 5), 9, False), ((4, 5), 0, True), ((4, 5), 1, None), ((1, 5), 0, None)],
)
def test_a_constant_mask_is_dropped_if_plain_or_causal(rewritten, shape, diagonal, causal):
    def model(q, k):
        mask = torch.ones(shape, dtype=torch.bool, device=q.device).tril(diagonal)
        return F.scaled_dot_product_attention(q, k, k, mask)

    check(model, (torch.randn(1, 2, 4, 16), torch.randn(1, 2, 5, 16)))
    (attention,) = rewritten(aten.scaled_dot_product_attention.default)
    assert (attention.args[5] if attention.args[3] is None else None) == causal


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(7, 2, 3), (3, 2, 0), (4, 4, 0), ((3, 5), 3, 2)]
)
def test_a_strided_convolution_of_an_image_at_any_size(kernel, stride, padding):
    calls = [(torch.randn(2, 3, h, w),) for h, w in [(9, 12), (16, 17), (10, 20)]]
    inputs = [ranged((2, 3, (9, 16, 16), (12, 16, 20)))]
    check(nn.Conv2d(3, 4, kernel, stride, padding), *calls, inputs=inputs)


@pytest.mark.parametrize(
    ("shift", "bound", "dropped"), [(0, 0, True), (-1, 0, False), (0, 1, False)]
)
def test_a_mask_of_positions_that_always_holds_is_dropped(rewritten, shift, bound, dropped):
    def attend(x):
        positions = torch.arange(length := x.shape[2], device=x.device) + shift
        mask = (positions[None, None, None] >= bound).expand(1, 1, length, length)
        return F.scaled_dot_product_attention(x, x, x, mask)

    check(attend, (torch.randn(1, 2, 5, 8),), inputs=[ranged((1, 2, (2, 4, 9), 8))])
    (node,) = rewritten(aten.scaled_dot_product_attention.default)
    assert (node.args[3] is None) == dropped


@pytest.mark.parametrize(("bound", "rows"), [(0, 1), (1, 5)])
def test_a_padding_mask_is_not_repeated_for_each_query(rewritten, bound, rows):
    def attend(x, real):
        queries = torch.arange(5, device=x.device)[None, None, :, None] >= bound
        mask = (queries & real[:, None, None]).expand(2, 1, 5, 5)
        return F.scaled_dot_product_attention(x, x, x, mask)

    check(attend, (torch.randn(2, 2, 5, 8), torch.arange(5) < torch.tensor([[3], [5]])))
    (node,) = rewritten(aten.scaled_dot_product_attention.default)
    assert node.args[3].meta["val"].shape[2] == rows


def test_one_query_head_is_still_broadcast():
    def model(q, k, v):
        keys, values = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        return F.scaled_dot_product_attention(q, keys, values)

    check(model, tuple(torch.randn(1, n, 5, 16) for n in (1, 2, 2)))


def test_folding_a_batch_norm_keeps_float64_exact(rewritten):
    layers = nn.Conv1d(3, 4, 2, dtype=torch.float64), nn.BatchNorm1d(4, dtype=torch.float64)
    model = Branches(lambda x, conv, norm: (y := norm(conv(x)), y.float().relu()), *layers).eval()
    check(model, (torch.randn(2, 3, 5, dtype=torch.float64),), fallbacks=2)
    assert not rewritten(aten.batch_norm.default)


def test_a_sparse_constant_is_left_to_pytorch():
    model = Branches(lambda x: torch.sparse.mm(model.edges, x).relu())
    model.edges = nn.Buffer(torch.eye(5).to_sparse())
    check(model, (torch.randn(5, 4),), fallbacks=1)
