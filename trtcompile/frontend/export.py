"""Exports a module once, for the union of its profiles."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel

from trtcompile.errors import TrtCompileError
from trtcompile.frontend.declaration import Declaration
from trtcompile.profiles.input import Shape
from trtcompile.profiles.table import InputSpec, ProfileTable, is_static


def export(
    model: nn.Module, declaration: Declaration, table: ProfileTable, device: torch.device
) -> ExportedProgram:
    """`Dim.AUTO` lets the model tie axes and add guards freely; both are checked afterwards."""
    failures = []
    first, *others = dict.fromkeys(_example_shapes(table))
    # To choose a kernel for attention, torch compares sizes, and so ties those that happen to be
    # equal. The math backend asks nothing, but its result has strides that a `view` may refuse.
    # The last try covers an optimum at which the axes do not fit together.
    attempts: list[Any] = [(first, sdpa_kernel(SDPBackend.MATH)), (first, nullcontext())]
    for shapes, attention in attempts + [(shapes, nullcontext()) for shapes in others[:1]]:
        pairs = zip(table.inputs, shapes, declaration.variables, strict=True)
        values = [_example(spec, shape, leaf, device) for spec, shape, (_, leaf) in pairs]
        dynamic = torch.export.ShapesCollection()
        for spec, value in zip(table.inputs, values, strict=True):
            axes = dict.fromkeys(_dynamic_axes(spec), Dim.AUTO)
            dynamic[value] = axes if spec.dtype else axes.get(0)
        args, kwargs = declaration.call(values)
        try:
            with attention:
                return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic)
        except Exception as error:
            failures.append((shapes, error))
    shapes, cause = failures[1]
    given = ", ".join(
        f"{spec.name} {shape}" for spec, shape in zip(table.inputs, shapes, strict=True)
    )
    raise TrtCompileError(
        f"torch.export could not trace {type(model).__name__} for {given}. Check that the model "
        "takes such inputs, or use torch.compile(backend='trtcompile'), which runs in Python what "
        f"it cannot trace.\n{type(cause).__name__}: {cause}"
    ) from cause


def _example(spec: InputSpec, shape: Shape, leaf: Any, device: torch.device) -> Any:
    if spec.dtype is None:
        wrapper = torch.export.dynamic_shapes._IntWrapper  # gives an int an identity
        return wrapper(shape[0])
    if isinstance(leaf, torch.Tensor):
        # A copy, or export would take one tensor given twice for one input.
        return leaf.detach().to(device, copy=True)
    return torch.empty(shape, dtype=spec.dtype, device=device)


def _dynamic_axes(spec: InputSpec) -> list[int]:
    return [i for i, ranges in enumerate(zip(*spec.ranges, strict=True)) if not is_static(ranges)]


def _example_shapes(table: ProfileTable) -> Iterator[tuple[Shape, ...]]:
    """Export fixes any axis that it sees at 0 or 1, so dynamic axes get at least 2."""
    corners = [
        [[getattr(axis, which) for axis in spec.ranges[profile]] for spec in table.inputs]
        for which in ("opt", "max")
        for profile in range(len(table.names))
    ]
    dynamic = [(i, axis) for i, spec in enumerate(table.inputs) for axis in _dynamic_axes(spec)]
    for shapes in sorted(corners, key=lambda shapes: sum(shapes[i][a] < 2 for i, a in dynamic)):
        for i, axis in dynamic:
            shapes[i][axis] = max(2, shapes[i][axis])
        yield tuple(map(tuple, shapes))
