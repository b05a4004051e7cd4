"""A compiled model takes the original's place in the libraries that call it."""

import gc
import os
import weakref

import pytest
import torch
import transformers
from harness import DEVICE, assert_close, compile_model, ranged
from torch import nn

TOKENS = ranged(((1, 2, 8), (2, 16, 64)), dtype=torch.int64)
NAMES = ("input_ids", "token_type_ids", "attention_mask")
TEXTS = ["Leaves turn yellow in autumn.", "Tides follow the Moon, twice a day.", "Yes."]

downloads = pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="downloads a model")


def test_plain_attributes_are_kept_and_the_original_is_not():
    class Model(nn.Linear):
        kind = "linear"

        def __init__(self):
            super().__init__(4, 4, dtype=torch.half)
            self.labels, self.parts, self.hook = ["a"], [self.weight], self.extra_repr
            self.register_buffer("device", torch.zeros(()))

        def forward(self, x):
            return super().forward(x.half()) + self.device.add_(1)

    fast = compile_model(model := Model(), [torch.ones(2, 4)])
    assert (fast.kind, fast.labels, fast.in_features, fast.dtype) == (
        "linear",
        ["a"],
        4,
        torch.half,
    )
    assert fast.device is fast.get_buffer("device")
    assert not any(hasattr(fast, name) for name in ("parts", "hook", "weight", "module"))
    original = weakref.ref(model)
    del model
    gc.collect()
    assert original() is None


@downloads
def test_pipeline():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    eager = transformers.pipeline("text-classification", name, device=DEVICE)
    fast = compile_model(eager.model, kwarg_inputs=dict.fromkeys(NAMES, TOKENS))
    assert (fast.config, fast.device, fast.dtype) == (eager.model.config, DEVICE, torch.float32)
    ours = transformers.pipeline(
        "text-classification", fast, tokenizer=eager.tokenizer, device=DEVICE
    )
    for batch_size in (1, 2):
        results = [x(TEXTS, batch_size=batch_size, function_to_apply="none") for x in (ours, eager)]
        assert_close(*(torch.tensor([row["score"] for row in rows]) for rows in results))
    assert fast.serving_stats()["calls"] == 5
