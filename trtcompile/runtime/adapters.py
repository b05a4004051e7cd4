"""Merges PEFT's adapters into a copy of a model, without importing that package."""

import copy
import itertools
from typing import Any

import xxhash
from torch import nn

from trtcompile.errors import TrtCompileError


def adapter_settings(model: nn.Module) -> str:
    """A digest of what its adapters compute by, beyond the state dict. Empty if it has none."""
    names = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
    layers = filter(_is_adapted, model.modules())
    settings = [[getattr(layer, name, None) for name in names] for layer in layers]
    return xxhash.xxh128_hexdigest(repr(settings).encode()) if settings else ""


def without_adapters(model: nn.Module) -> nn.Module:
    """A plain model that computes the same. The original stays as it is."""
    if not any(_is_adapted(x) or _is_peft_model(x) for x in model.modules()):
        return model
    tensors = itertools.chain(model.parameters(), model.buffers())
    copied = copy.deepcopy(model, {id(x): x for x in tensors})
    layers: list[Any] = [x for x in copied.modules() if hasattr(type(x), "get_base_layer")]
    for layer in layers:  # a merge must reach neither the original nor a weight that is tied
        layer.base_layer = copy.deepcopy(layer.base_layer)
    try:
        return _unwrapped(copied)
    except (NotImplementedError, ValueError) as error:
        raise TrtCompileError(f"PEFT cannot merge this adapter into weights: {error}") from error


def _unwrapped(module: Any) -> nn.Module:
    """Follows each layer's `forward`, which adds nothing to a weight with a merged adapter."""
    if _is_peft_model(module):
        if module.active_peft_config.is_prompt_learning:
            raise ValueError("it learns a prompt.")
        return _unwrapped(module.get_base_model())
    if not _is_adapted(module):
        for name, child in list(module.named_modules(remove_duplicate=False))[1:]:
            if "." not in name:
                setattr(module, name, _unwrapped(child))
        return module
    is_off, is_merged = module.disable_adapters, getattr(module, "merged", False)
    if is_off and hasattr(module, "modules_to_save"):
        # Unloading this in PEFT before 0.22 gives the trained copy, even with the adapter off.
        return module.original_module
    if is_off and is_merged:
        module.unmerge()
    merges = not is_off and not is_merged
    if hasattr(module, "unload_and_optionally_merge_module"):
        return module.unload_and_optionally_merge_module(merges, False, None)
    if merges:
        module.merge()
    return module.get_base_layer()


def _is_adapted(module: nn.Module) -> bool:
    """A layer with an adapter, or one that is trained whole, as for `modules_to_save`."""
    return hasattr(type(module), "adapter_layer_names")


def _is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "active_peft_config")
