"""A model that eager rejects for the declared types is refused, with the types as the cause."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, compile_model, ranged
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trtcompile import Input, TrtCompileError


class With(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.function(x, self.weight)


#: Each with the shape of one of its rows.
MODELS = {
    "linear": (nn.Sequential(nn.ReLU(), nn.Linear(8, 8), nn.GELU()), (8,)),
    "convolution": (nn.Conv2d(4, 4, 3), (4, 8, 8)),
    "grouped": (nn.Conv1d(4, 4, 3, groups=2), (4, 8)),
    "transposed": (nn.ConvTranspose1d(4, 4, 3), (4, 8)),
    "matmul": (With(torch.matmul, 8, 8), (8,)),
    "einsum": (With(lambda x, w: torch.einsum("bij,jk->bik", x, w), 8, 8), (3, 8)),
    "addmm": (With(lambda x, w: torch.addmm(w[0], x, w), 8, 8), (8,)),
    "attention": (With(lambda x, w: F.scaled_dot_product_attention(x, w, w), 1, 3, 8), (3, 8)),
    "index": (With(lambda x, w: w.index_select(0, x[:, 0]), 8, 8), (3,)),
    "scatter": (With(lambda x, w: x.index_add(1, x[0].long() * 0, w.expand_as(x)), 8), (8,)),
    "prelu": (nn.PReLU(), (8,)),
    "embedding": (nn.Embedding(8, 8), (3,)),
}


@pytest.mark.parametrize("rows", [4, (1, 4, 8), (2, 4, 8)], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_forgotten_dtype_is_named(name, rows):
    model, shape = MODELS[name]
    model = model.to(DEVICE, torch.float16)
    with pytest.raises(RuntimeError):
        model(torch.ones(4, *shape, device=DEVICE))
    with pytest.raises(TrtCompileError, match=r"input '\w+' is torch.float32.*dtype="):
        compile_model(model, [ranged((rows, *shape))])


def test_an_exported_program_is_refused_too():
    program = torch.export.export(nn.Linear(8, 8).to(DEVICE).half(), (torch.ones(2, 8).to(DEVICE),))
    with pytest.raises(TrtCompileError, match=r"aten.linear.*float32 and torch.float16"):
        compile_model(program)


def test_types_that_eager_promotes_are_accepted():
    model = With(lambda x, w: torch.cat([x * w, w]).where(x[0] > 0, w), 1, 8).half()
    check(model, (torch.randn(4, 8),))


def test_a_right_model_is_not_run_at_its_size():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in (torch.ops.aten.mul, torch.ops.aten.mm):
                sizes.extend(x.numel() for x in args if type(x) is torch.Tensor)
            return op(*args, **(kwargs or {}))

    sizes, model = [], With(lambda x, w: (y := x * w * w) @ y.T, 8).half()
    with Sizes():
        compile_model(model, [Input((512, 8))], verify=False)
    assert sizes == [1, 1]
