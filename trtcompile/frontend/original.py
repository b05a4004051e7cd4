"""Runs the user's model and leaves it unchanged, to learn what a trace does not show."""

import dataclasses
import dis
import inspect
import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from trtcompile.artifact import structure
from trtcompile.frontend.declaration import Declaration
from trtcompile.frontend.probing import CheckedAndQuick
from trtcompile.frontend.replica import disposable
from trtcompile.profiles.region import Region
from trtcompile.torch_internals import pytree
from trtcompile.trials.samples import samples

#: What Hugging Face's callers pass to every model, whether or not it makes a difference.
_CUSTOMARY = {"return_dict": True, "output_attentions": False, "output_hidden_states": False}


@dataclasses.dataclass(frozen=True)
class Original:
    """The eager model. Each run is on a replica, so none changes it."""

    model: nn.Module
    declaration: Declaration
    device: torch.device

    def __call__(self, inputs: Sequence[Any], changing: Sequence[str]) -> list[Any]:
        """The flat outputs, and then the new values of the named buffers."""
        args, kwargs = self.declaration.call(inputs)
        with disposable(self.model, changing) as copied:
            outputs = [leaf for _, leaf in structure.flatten(copied(*args, **kwargs))[0]]
            return [*outputs, *(operator.attrgetter(name)(copied) for name in changing)]

    def neutral_keywords(self, region: Region, changing: Sequence[str]) -> dict[str, Any]:
        """The customary keywords with which the model gives what it gives without them."""
        parameters = inspect.signature(self.model.forward).parameters
        declared, config = self.declaration, getattr(self.model, "config", None)
        customary = _CUSTOMARY | {"use_cache": getattr(config, "use_cache", False) is True}
        candidates = {
            name: value
            for name, value in customary.items()
            if (parameters[name].default is None if name in parameters else declared.takes_any)
            if name not in declared.positional[: declared.num_args]
            if declared.arguments.get(name, value) is value
        }
        without = declared.without(candidates)
        inputs, expected = self._first_result(without, region, changing) if candidates else ([], ())

        def agrees(keywords: dict[str, Any]) -> bool:
            given = dataclasses.replace(without, arguments=without.arguments | keywords)
            return bool(expected) and _same(self._result(given, [inputs], changing), expected)

        if agrees(candidates):
            return candidates
        return {name: value for name, value in candidates.items() if agrees({name: value})}

    def unread_parameters(self, region: Region, changing: Sequence[str]) -> tuple[str, ...]:
        """The optional ones that `forward` never mentions, and that no decorator or hook reads."""
        declared, forward = self.declaration, self.model.forward
        if (code := getattr(inspect.unwrap(forward), "__code__", None)) is None:
            return ()
        mentioned = pytree.tree_leaves([x.argval for x in dis.get_instructions(code)])
        names = [
            name
            for name, parameter in inspect.signature(forward).parameters.items()
            if parameter.default is None and name in code.co_varnames
            if name not in (*mentioned, *declared.arguments) and "locals" not in code.co_names
        ]
        inputs, expected = self._first_result(declared, region, changing) if names else ([], ())

        def agrees(name: str) -> bool:
            given = dataclasses.replace(declared, arguments=declared.arguments | {name: "any"})
            return bool(expected) and _same(self._result(given, [inputs], changing), expected)

        return tuple(filter(agrees, names))

    def remembers(self, region: Region) -> bool:
        """Whether a call's result depends on the call before it."""
        inputs, fresh = self._first_result(self.declaration, region, ())
        other = pytree.tree_map_only(torch.Tensor, lambda x: x * x if x.numel() else x, inputs)
        later = fresh and self._result(self.declaration, [other, inputs], ())
        return bool(later) and not _same(later, fresh)

    def strides(self, region: Region, changing: Sequence[str]) -> dict[int, tuple[int, ...]]:
        """By output, if a trace may be wrong about them: export turns off cuDNN's channels-last."""
        if all(x.is_contiguous() for x in self.model.parameters() if x.ndim > 3):
            return {}
        _, result = self._first_result(self.declaration, region, changing)
        outputs = enumerate(leaf for _, leaf in (result[0] if result else ()))
        return {i: x.stride() for i, x in outputs if getattr(x, "layout", None) is torch.strided}

    def made_up(self, region: Region) -> Iterator[list[Any]]:
        """Flat inputs to try in turn, the small ones first."""
        symbols, leaves = region.symbols, [leaf for _, leaf in self.declaration.variables]
        domain = symbols.domains[0]
        for point in filter(domain.allows, (domain.small(), domain.best)):
            yield from samples(region.table, symbols.shapes(point), leaves, self.device)

    def _first_result(
        self, declaration: Declaration, region: Region, changing: Sequence[str]
    ) -> tuple[list[Any], Any]:
        tried = ((x, self._result(declaration, [x], changing)) for x in self.made_up(region))
        return next((pair for pair in tried if pair[1]), ([], ()))

    def _result(
        self, declaration: Declaration, calls: Sequence[list[Any]], changing: Sequence[str]
    ) -> Any:
        """The leaves and the structure that the last of the calls gives, or () if one fails."""
        with suppress(Exception), disposable(self.model, changing) as copied, CheckedAndQuick():
            for inputs in pytree.tree_map_only(torch.Tensor, torch.clone, calls):
                args, kwargs = declaration.call(inputs)
                result = copied(*args, **kwargs)
            return structure.flatten(result)
        return ()


def _same(a: Any, b: Any) -> bool:
    def is_close(x: Any, y: Any) -> bool:
        if not torch.is_tensor(x) or not torch.is_tensor(y):
            return type(x) is type(y) and x == y
        return (x.shape, x.dtype) == (y.shape, y.dtype) and x.allclose(y, equal_nan=True)

    if not a or a[1] != b[1]:
        return False
    return all(is_close(x, y) for (_, x), (_, y) in zip(a[0], b[0], strict=True))
