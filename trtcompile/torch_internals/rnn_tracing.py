"""Traces torch's recurrent ops without unrolling them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

RNNS = tuple(getattr(torch.ops.aten, x).input for x in ("lstm", "gru", "rnn_tanh", "rnn_relu"))

# On a GPU `gru_cell` calls this op, of which torch cannot tell the shapes without running it.
if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_thnn_fused_gru_cell", "Meta"):

    @torch.library.impl("aten::_thnn_fused_gru_cell", "Meta")
    def _gru_cell_results(_: Any, __: Any, hx: torch.Tensor, *biases: Any) -> Any:
        return hx.new_empty(hx.shape), hx.new_empty(hx.shape[0], 5 * hx.shape[1])


def rnn_results(x: torch.Tensor, hx: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    """Empty results for one of `RNNS`. Torch finds their shapes by unrolling, at a fixed length."""
    *_, bidirectional, batch_first = rest
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    steps = x.transpose(0, 1) if batch_first else x
    output = x.new_empty((*steps.shape[:2], states[0].shape[2] * (1 + bidirectional)))
    finals = (x.new_empty(state.shape) for state in states)
    return output.transpose(0, 1) if batch_first else output, *finals


@contextlib.contextmanager
def rnns_as_loops() -> Iterator[None]:
    """Lets `RNNS` be traced at a length that varies."""
    from torch.export._patches import _register_rnn_while_loop_decomposition
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    def infer(unrolled: Any, x: torch.Tensor, *rest: Any) -> Any:
        needs_values = get_proxy_mode() or not torch._subclasses.fake_tensor.is_fake(x)
        return (unrolled if needs_values else rnn_results)(x, *rest)

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)  # its RNN kernel fixes the length as well
        for op in RNNS:
            unrolled = op.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd]
            kernel = functools.partial(infer, unrolled)
            cleanup.enter_context(_register_rnn_while_loop_decomposition(op, kernel))
            op._dispatch_cache.clear()  # it may hold the unrolling kernel from an earlier trace
            cleanup.callback(op._dispatch_cache.clear)
        yield
