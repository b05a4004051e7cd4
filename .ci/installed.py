"""Checks an installed trtcompile: run it outside the checkout. It needs no GPU."""

import io
from pathlib import Path

import torch

import trtcompile
from trtcompile.runtime.executors import cpp

assert Path(__file__).resolve().parents[1] not in Path(trtcompile.__file__).parents
assert cpp.why_unusable() is None, cpp.why_unusable()

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU()).requires_grad_(False)
many = {"min_shape": (2, 8), "opt_shape": (4, 8), "max_shape": (16, 8)}
inputs = [trtcompile.Input(profiles=[{"shape": (1, 8)}, many])]
fast = trtcompile.compile(model, inputs, require_full_compilation=True, cache=False)
for x in (torch.randn(1, 8), torch.randn(9, 8)):
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
trtcompile.save(fast, file := io.BytesIO())
assert trtcompile.load(io.BytesIO(file.getvalue())).engines[0].plan == fast.engines[0].plan
torch.testing.assert_close(
    torch.compile(model, backend="trtcompile")(x), model(x), rtol=1e-4, atol=1e-5
)
print(f"{trtcompile.__file__} works.")
