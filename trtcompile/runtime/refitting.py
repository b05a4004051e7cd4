"""Gives an artifact other weights, or takes them out. The old artifact stays as it is."""

import copy
import dataclasses
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.artifact import Artifact, Variant
from trtcompile.artifact.program import Program
from trtcompile.artifact.weights import Weights, digest, name_in_plan
from trtcompile.errors import FrozenWeights, TensorRTError, TrtCompileError
from trtcompile.runtime import cuda
from trtcompile.runtime.capture import between_captures
from trtcompile.runtime.given_weights import host_copy
from trtcompile.target.library import checked, logger, trt, trt_weights
from trtcompile.torch_internals import autocast_disabled


def weights_of(artifact: Artifact) -> Weights:
    if artifact.weights is None:
        raise FrozenWeights(
            "This model's weights are frozen into its engines. To change them or leave them out, "
            "compile it again, on a GPU, with refittable=True."
        )
    return artifact.weights


@torch.inference_mode(False)
def refitted(artifact: Artifact, given: Mapping[str, torch.Tensor]) -> Artifact:
    """`given` has been matched with its weights. If it changes none, this returns `artifact`."""
    old = weights_of(artifact)
    values, digests = dict(old.values), dict(old.digests)
    for source, x in {old.specs[name].source: x for name, x in given.items()}.items():
        if source:
            values[source] = host_copy(x, old.specs[source].dtype)
            digests[source] = digest(values[source])
    changed = {name for name in digests if digests[name] != old.digests[name]}
    if not changed and not old.are_absent:
        return artifact
    weights = dataclasses.replace(old, values=values, digests=digests)
    with autocast_disabled():
        variants = [
            _refitted_variant(x, values, changed, old.are_absent, artifact.device)
            for x in artifact.variants
        ]
    state = {
        name: values[name].to(x.device) if name in changed else x
        for name, x in artifact.state.items()
    }
    return dataclasses.replace(artifact, variants=tuple(variants), weights=weights, state=state)


def _refitted_variant(
    variant: Variant,
    values: Mapping[str, torch.Tensor],
    changed: set[str],
    is_empty: bool,
    device: torch.device,
) -> Variant:
    assert variant.derivations
    derived, engines = variant.derivations.run(values), list(variant.engines)
    # An engine's saved checks hold for the weights in it and in all that runs before it.
    if changed:
        engines = [dataclasses.replace(x, checks=(), checked_on="") for x in engines]
    for number, engine in enumerate(engines):
        own = {where: x for where, x in derived.items() if where.engine == number}
        needed = {x.position: x.sources[0] for x in own if changed.intersection(x.sources)}
        if needed or is_empty:
            tensors = list(own.values())
            if engine.rebuild:
                plan, evaluate = engine.rebuild(tensors)
            else:
                plan, evaluate = refitted_plan(engine.plan, tensors, needed, device), None
            engines[number] = dataclasses.replace(engine, plan=plan, evaluate=evaluate, reread=None)
    constants = {where.position: x for where, x in derived.items() if where.engine is None}
    program = _with_constants(variant.program, constants)
    return dataclasses.replace(variant, program=program, engines=tuple(engines))


def without_weights(artifact: Artifact) -> Artifact:
    weights = weights_of(artifact)
    if not artifact.has_refittable_plans:
        raise TrtCompileError(
            "Only TensorRT's refitter can take the weights out of a plan and put them back, and "
            "it needs a model that was compiled on a GPU. Compile it there."
        )
    variants = []
    for variant in artifact.variants:
        assert variant.derivations
        places = (x.position for x in variant.derivations.destinations if x.engine is None)
        program = _with_constants(variant.program, dict.fromkeys(places, torch.empty(0)))
        engines = (
            dataclasses.replace(x, plan=_stripped_plan(x.plan, artifact.device))
            for x in variant.engines
        )
        variants.append(dataclasses.replace(variant, program=program, engines=(*engines,)))
    weights = dataclasses.replace(weights, values={})
    return dataclasses.replace(artifact, variants=tuple(variants), weights=weights)


def _with_constants(program: Program, constants: Mapping[int, torch.Tensor]) -> Program:
    if not constants:
        return program
    attributes = {
        name: constants[index].to(held.device, copy=True) if index in constants else held
        for index, (name, held) in enumerate(program.attributes.items())
    }
    graph = copy.deepcopy(program.code.graph)
    return dataclasses.replace(program, code=fx.GraphModule(attributes, graph))


def refitted_plan(
    plan: bytes, tensors: Sequence[torch.Tensor], needed: Mapping[int, str], device: torch.device
) -> bytes:
    """`tensors` are all of the network's weights. `needed` names those that must take effect.

    TensorRT may combine any of them, and fills a stripped plan's gaps with nothing, so all are set.
    """
    dense = [x.cpu().resolve_neg().contiguous() for x in tensors]

    def refit(engine: Any) -> bytes:
        refitter = trt.Refitter(engine, logger())
        offered = set(refitter.get_all_weights())
        for index, x in enumerate(dense):
            if (name := name_in_plan(index)) in offered:
                is_int4 = refitter.get_weights_prototype(name).dtype == trt.int4
                if not refitter.set_named_weights(name, trt_weights(x, is_int4)):
                    raise TensorRTError(f"TensorRT refused the new {name} of an engine.")
            elif index in needed and x.numel():
                raise FrozenWeights(
                    f"TensorRT has folded {needed[index]!r} into the engine, so it cannot be "
                    "refitted. Compile the model again with the new weights."
                )
        if (missing := refitter.get_missing_weights()) or not refitter.refit_cuda_engine():
            raise TensorRTError(f"TensorRT could not refit the engine. It lacks {missing}.")
        return _serialized(engine, with_weights=True)

    return _edited(plan, device, "refit the engine", refit)


def _stripped_plan(plan: bytes, device: torch.device) -> bytes:
    action = "take the weights out of the engine"
    return _edited(plan, device, action, lambda engine: _serialized(engine, with_weights=False))


def _edited(plan: bytes, device: torch.device, action: str, edit: Callable[[Any], bytes]) -> bytes:
    """Works on a copy of the engine, since replaying a CUDA graph from before a refit crashes.

    The copy is freed before other threads may capture again, also if this raises.
    """
    if device.type != "cuda":
        raise TrtCompileError(f"TensorRT needs a GPU to {action}. Move the model to one.")

    def load_and_edit(runtime: Any) -> bytes:
        if (engine := runtime.deserialize_cuda_engine(plan)) is None:
            raise TensorRTError(f"TensorRT could not {action}, because it could not load it.")
        return edit(engine)

    with between_captures(), cuda.OnDevice(device.index), cuda.beside_captures(), checked(action):
        try:
            return load_and_edit(trt.Runtime(logger()))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise


def _serialized(engine: Any, with_weights: bool) -> bytes:
    config, flags = engine.create_serialization_config(), trt.SerializationFlag
    config.set_flag(flags.INCLUDE_REFIT)
    (config.clear_flag if with_weights else config.set_flag)(flags.EXCLUDE_WEIGHTS)
    return bytes(engine.serialize_with_config(config))
