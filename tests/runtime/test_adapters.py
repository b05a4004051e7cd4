"""A refit takes a model with PEFT's adapters in whatever state those are."""

import copy

import peft
import pytest
import torch
from harness import DEVICE, assert_close, compile_model, on_device
from torch import nn

from trtcompile import TrtCompileError

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
X = torch.randn(2, 4, device=DEVICE)


def plain(tied=False):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).to(DEVICE)
    if tied:
        model[2].weight = model[0].weight
    return model


def lora(*targets, **settings):
    return peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **settings)


@torch.no_grad()
def adapted(model=None, **settings):
    model = peft.get_peft_model(model or plain(), lora("0", **settings))
    for x in model.parameters():
        x.add_(x.requires_grad * torch.rand_like(x))
    return model


@torch.no_grad()
def assert_takes(fast, model, inputs=(X,)):
    before = copy.deepcopy(model.state_dict())
    fast.refit(model)
    assert_close(model.state_dict(), before)
    assert_close(fast(*inputs), model(*inputs))


def test_the_base_model_takes_any_adapter():
    fast = compile_model(plain(), [X], refittable=True)
    assert_takes(fast, adapted(use_dora=True))
    assert_takes(fast, adapted(plain(tied=True)))
    assert_takes(fast, peft.inject_adapter_in_model(lora("1"), plain()))
    assert_takes(fast, model := adapted(modules_to_save=["2"]))
    model.merge_adapter()
    assert_takes(fast, model)
    with model.disable_adapter():
        assert_takes(fast, model)
    (model := adapted()).add_adapter("second", lora("0", "1"))
    model.base_model.set_adapter(["default", "second"])
    model.merge_adapter(["default"])
    assert_takes(fast, model)


def test_an_adapter_on_one_of_two_tied_layers_is_refused():
    fast = compile_model(plain(tied=True), [X], refittable=True)
    with pytest.raises(TrtCompileError, match=r"'0.weight' and '2.weight' were tied"):
        fast.refit(adapted(plain(tied=True)))


def test_a_model_that_was_compiled_with_an_adapter_takes_only_its_like():
    fast = compile_model(adapted(), [X], refittable=True)
    assert_takes(fast, adapted())
    merged, disabled = adapted(), adapted()
    merged.merge_adapter()
    with disabled.disable_adapter():
        for other in (merged, disabled, adapted(lora_alpha=1), plain()):
            with pytest.raises(TrtCompileError, match="Compile the base model"):
                fast.refit(other)


@pytest.mark.parametrize("steps", [(), ("fuse_lora",), ("fuse_lora", "unload_lora")], ids=str)
@torch.no_grad()
def test_a_denoiser_takes_the_lora_that_diffusers_put_into_it(steps):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=1,
    ).eval()
    inputs = on_device((torch.randn(1, 4, 4, 4), torch.tensor(1), torch.randn(1, 3, 8)))
    fast = compile_model(unet, inputs, refittable=True)
    before = fast(*inputs).sample
    unet.add_adapter(lora("to_q", "to_v", "conv1"))
    for step in steps:
        getattr(unet, step)()
    assert_takes(fast, unet, inputs)
    assert not torch.allclose(before, unet(*inputs).sample, atol=1e-2)
