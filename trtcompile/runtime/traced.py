"""The operators that stand for a compiled module in a traced graph, and their shape function."""

import io
import json
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trtcompile.artifact.artifact import Variant
from trtcompile.artifact.layouts import Layout, laid_out
from trtcompile.artifact.results import Result, common
from trtcompile.errors import TrtCompileError
from trtcompile.profiles import formula
from trtcompile.profiles.table import ProfileTable
from trtcompile.torch_internals import (
    constant_for_dynamo,
    hidden_from_dynamo,
    outside_tracing,
    storage_id,
)

_LIBRARY = torch.library.Library("trtcompile", "FRAGMENT")
#: `key` finds the module in this process. Elsewhere it is loaded from `file`, the bytes of `save`.
_COMMON = "str key, Tensor? file, str layout, Tensor[] tensors, SymInt[] ints"
_TAGS = (torch.Tag.cudagraph_unsafe,)  # a replay would not see a new pin
# An empty tensor leads the results. ExecuTorch takes the `len` of the first, which fixes its size.
_LIBRARY.define(f"call({_COMMON}) -> Tensor[]", tags=_TAGS)
# Torch cannot functionalize an operator that both writes and returns a list.
_LIBRARY.define(
    f"call_into({_COMMON}, Tensor(a!)[] written, Tensor(b!)[] outputs) -> ()", tags=_TAGS
)

#: The compiled modules of this process, by key.
MODULES: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_loaded: dict[tuple[int, torch.device], Any] = {}
_loading = threading.Lock()


class Interface(NamedTuple):
    """How a module's flat inputs and outputs map to the operators' arguments and results."""

    #: A letter for each input: it is among the `t`ensors, the `i`nts or the `w`ritten. The buffers
    #: are the rest of the written. Further ints serve only the shape function.
    kinds: str
    results: tuple[Result, ...]
    layouts: tuple[Layout, ...]
    device: str

    @property
    def text(self) -> str:
        tensors = [(i, x) for i, x in enumerate(self.results) if x.dtype]
        outputs = [
            [str(x.dtype).removeprefix("torch."), x.shape, dict(self.layouts).get(i)]
            for i, x in tensors
        ]
        return json.dumps([self.kinds, outputs, self.device])


@hidden_from_dynamo
def call_untraced(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Breaks the graph that Dynamo is tracing."""
    return forward(*args, **kwargs)


def call_traced(key: str, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> list[Any]:
    """The flat outputs, through one of the operators."""
    kinds, layout, results, is_exporting = _interface(key)
    target = key, _file(key) if is_exporting else None, layout
    return emit_call(target, kinds, results, inputs, state)


def emit_call(
    target: tuple[str, torch.Tensor | None, str],
    kinds: str,
    results: Sequence[Any],
    inputs: Sequence[Any],
    state: Sequence[torch.Tensor] = (),
) -> list[Any]:
    """`target` holds the operators' first three arguments, and the rest are of an `Interface`."""
    tensors = [x for x, kind in zip(inputs, kinds, strict=True) if kind == "t"]
    tensors = [x.detach() if x.requires_grad else x for x in tensors]
    ints = [x for x, kind in zip(inputs, kinds, strict=True) if kind == "i"]
    written = [x for x, kind in zip(inputs, kinds, strict=True) if kind == "w"] + list(state)
    arguments = *target, tensors, ints
    if written:
        outputs = _empty_outputs(_parsed(target[2]), tensors, ints, written)
        torch.ops.trtcompile.call_into.default(*arguments, written, outputs)
    else:
        outputs = torch.ops.trtcompile.call.default(*arguments)[1:]
    remaining, shapes = iter(outputs), _shapes(inputs)
    return [
        next(remaining) if dtype else formula.evaluate(shape[0], shapes) for dtype, shape in results
    ]


def interface(table: ProfileTable, variants: Sequence[Variant], device: Any) -> Interface | None:
    if (results := common([variant.program.results for variant in variants])) is None:
        return None
    mutated = {index for variant in variants for index in variant.program.mutated_inputs}
    kinds = ("w" if i in mutated else "t" if x.dtype else "i" for i, x in enumerate(table.inputs))
    return Interface("".join(kinds), results, variants[-1].layouts, str(device))


@constant_for_dynamo
def _interface(key: str) -> Any:
    module = MODULES[key]
    found = interface(module.profile_table, module.variants, module.placement.device)
    writes = any(x.program.state or x.program.mutated_inputs for x in module.variants)
    if found is None or (writes and any(x.dtype and None in x.shape for x in found.results)):
        raise TrtCompileError(
            "This compiled model cannot be traced, since the shapes of its results are not known "
            "before a call. Compile it again if it is from a file of format 1. Otherwise call it "
            "outside the traced code, or leave out fullgraph=True."
        )
    results = tuple(map(tuple, found.results))
    return found.kinds, found.text, results, torch.compiler.is_exporting()


@constant_for_dynamo
def _file(key: str) -> torch.Tensor:
    from trtcompile.runtime.saving import encoded

    with outside_tracing():
        return torch.frombuffer(encoded(MODULES[key].stateless_artifact), dtype=torch.uint8)


@constant_for_dynamo
def _parsed(layout: str) -> Any:
    def tupled(data: Any) -> Any:
        return tuple(map(tupled, data)) if isinstance(data, list) else data

    return tupled(json.loads(layout))


def _flat(kinds: str, tensors: Any, ints: Any, written: Any) -> list[Any]:
    sources = {"t": iter(tensors), "i": iter(ints), "w": iter(written)}
    return [next(sources[kind]) for kind in kinds] + list(sources["i"])


def _shapes(inputs: Sequence[Any]) -> list[Any]:
    return [x.shape if isinstance(x, torch.Tensor) else (x,) for x in inputs]


def _device(tensors: Sequence[torch.Tensor], traced_on: str) -> torch.device:
    """An exported program may have been moved. A 0-d input may be on the CPU wherever it is."""
    return next((x.device for x in tensors if x.ndim or not x.is_cpu), torch.device(traced_on))


def _empty_outputs(layout: Any, tensors: Any, ints: Any, written: Any) -> list[torch.Tensor]:
    kinds, described, device = layout
    shapes, outputs = _shapes(_flat(kinds, tensors, ints, written)), []
    device = _device([*tensors, *written], device)
    for dtype, sizes, order in described:
        shape = [
            torch.library.get_ctx().new_dynamic_size() if x is None else formula.evaluate(x, shapes)
            for x in sizes
        ]
        axes = order or list(range(len(shape)))
        outputs.append(
            torch.empty_permuted(shape, axes, dtype=getattr(torch, dtype), device=device)
        )
    return outputs


@torch.library.register_fake("trtcompile::call", lib=_LIBRARY)
def _shape_function(key: str, file: Any, layout: str, tensors: Any, ints: Any) -> Any:
    return [torch.empty(0, device="cpu"), *_empty_outputs(_parsed(layout), tensors, ints, ())]


torch.library.register_fake("trtcompile::call_into", lambda *_: None, lib=_LIBRARY)


def _run(key: str, file: Any, layout: str, tensors: Any, ints: Any, written: Any) -> list[Any]:
    kinds, _, device = _parsed(layout)
    module = _module(key, file, _device([*tensors, *written], device))
    inputs = _flat(kinds, tensors, ints, written)[: len(kinds)]
    return [x for x in module.call_flat(inputs, written[kinds.count("w") :]) if torch.is_tensor(x)]


@torch.library.impl(_LIBRARY, "call", "CompositeExplicitAutograd")
def _call(key: str, file: Any, layout: str, tensors: Any, ints: Any) -> list[torch.Tensor]:
    """Torch relies on results that have the declared strides, and memory of their own."""
    outputs, taken = [torch.empty(0, device="cpu")], {storage_id(x) for x in tensors}
    results = _run(key, file, layout, tensors, ints, ())
    for x, (*_, order) in zip(results, _parsed(layout)[1], strict=True):
        x = x.clone() if storage_id(x) in taken or x.storage_offset() else x
        taken.add(storage_id(x))
        outputs += laid_out([x], [Layout(0, order or tuple(range(x.ndim)))])
    return outputs


@torch.library.impl(_LIBRARY, "call_into", "CompositeExplicitAutograd")
def _call_into(*arguments: Any) -> None:
    for output, result in zip(arguments[-1], _run(*arguments[:-1]), strict=True):
        output.copy_(result)


def _module(key: str, file: torch.Tensor | None, device: torch.device) -> Any:
    module = MODULES.get(key)
    if module is not None and (file is None or module.placement.device == device):
        return module
    if file is None:
        raise TrtCompileError("A traced graph calls a compiled model that no longer exists.")
    from trtcompile.runtime.saving import load

    with _loading:
        if (place := (storage_id(file), device)) not in _loaded:
            _loaded[place] = load(io.BytesIO(file.cpu().numpy().data), device=device)
            weakref.finalize(file.untyped_storage(), _loaded.pop, place)
        return _loaded[place]
