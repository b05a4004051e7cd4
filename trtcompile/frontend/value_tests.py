"""Traces through the `if tensor:` and `assert tensor` for which one outcome is enough.

That is so where the other outcome raises, and where the tensor depends on weights alone. A run of
the model shows which outcome to trace. The graph asserts it, so no call takes the wrong branch.
"""

import collections
import inspect
import linecache
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from trtcompile.frontend.declaration import Declaration
from trtcompile.frontend.idioms import overriding
from trtcompile.frontend.probing import CheckedAndQuick
from trtcompile.frontend.replica import disposable
from trtcompile.graph import facts, kinds
from trtcompile.graph.kinds import aten
from trtcompile.torch_internals import pytree

#: The functions by which Python code can learn a tensor's values.
_READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "equal", "allclose"}


class Site(NamedTuple):
    """An instruction in Python code."""

    file: str
    line: int
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, `{linecache.getline(self.file, self.line).strip()}`"


class NeedsBothBranches(Exception):
    """Its argument is the `Site` of a test whose outcome a call can change."""


class ValueTests:
    """The outcome of each test of a tensor in a run of the model."""

    def __init__(
        self, model: nn.Module, declaration: Declaration, samples: Iterable[list[Any]]
    ) -> None:
        """Uses the first of these flat inputs that the model accepts."""
        self._model, self._declaration = model, declaration
        self.outcomes: dict[Site, bool] = {}
        for inputs in samples:
            self._inputs = inputs
            with suppress(Exception):  # the model's own, of any kind
                seen = self._run(_Watcher())
                self.outcomes = {site: x.pop() for site, x in seen.items() if len(x) == 1}
                break

    @contextmanager
    def assumed(self) -> Iterator[None]:
        """Makes this thread's fake tensors give the same outcomes."""
        tracer = threading.get_ident()

        def test(x: torch.Tensor) -> bool:
            site = _site(inspect.currentframe())
            if threading.get_ident() != tracer or site not in self.outcomes:
                return torch.Tensor.__bool__(x)
            holds = x.bool() if self.outcomes[site] else x.logical_not()
            aten._assert_async(holds.cpu(), _message(site))  # on a GPU it would end the context
            return self.outcomes[site]

        with overriding("__bool__", test):
            yield

    def check(self, graph: fx.Graph) -> None:
        """Raises unless each assertion in this functional graph fails only where the model does."""
        fixed: set[fx.Node] = set()
        for node in graph.nodes:
            is_pure = node.op == "call_function" and not kinds.has_effects(node)
            if facts.constant(node) is not None or (is_pure and fixed >= {*node.all_input_nodes}):
                fixed.add(node)
        asserted = graph.find_nodes(op="call_function", target=aten._assert_async.msg)
        varying = {node.args[1] for node in asserted if node.args[0] not in fixed}
        for site in self.outcomes:
            if _message(site) in varying and not self._raises_otherwise(site):
                raise NeedsBothBranches(site)

    def _raises_otherwise(self, site: Site) -> bool:
        """Whether the other outcome makes the same function raise, whatever the tensors hold."""
        watcher = _Watcher(inverted=site)
        try:
            self._run(watcher)
        except Exception as error:
            last: Any = error.__traceback__
            while last.tb_next:
                last = last.tb_next
            return last.tb_frame is watcher.inverted_in
        return False

    def _run(self, watcher: "_Watcher") -> dict[Site, set[bool]]:
        inputs = pytree.tree_map_only(torch.Tensor, torch.clone, self._inputs)
        args, kwargs = self._declaration.call(inputs)
        with disposable(self._model) as copied, CheckedAndQuick(), watcher:
            copied(*args, **kwargs)
        return watcher.outcomes


class _Watcher(TorchFunctionMode):
    """Notes the outcomes of tests. After the `inverted` one, it refuses to read any tensor."""

    def __init__(self, inverted: Site | None = None) -> None:
        super().__init__()
        self.outcomes: dict[Site, set[bool]] = collections.defaultdict(set)
        self._inverted = inverted
        #: The frame that got the inverted outcome.
        self.inverted_in: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.inverted_in and getattr(func, "__name__", None) in _READS:
            raise NeedsBothBranches(self._inverted)
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.__bool__:
            frame: Any = inspect.currentframe()
            self.outcomes[site := _site(frame)].add(result)
            if site == self._inverted:
                self.inverted_in = frame.f_back
                return not result
        return result


def _site(callee: Any) -> Site:
    """Of the call that made this frame."""
    caller = callee.f_back
    return Site(caller.f_code.co_filename, caller.f_lineno, caller.f_lasti)


def _message(site: Site) -> str:
    return f"These inputs fail the model's test at {site}."
