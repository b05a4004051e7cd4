"""Runs one step of a recurrence for each row of a sequence."""

from collections.abc import Callable, Sequence

import torch

from trtcompile.network.recipe import CloseRecurrence
from trtcompile.network.tensor import Tensor, concat
from trtcompile.target.library import trt

#: Is given one row and the state, and returns the next state.
Step = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]
Scanned = tuple[Tensor, Sequence[Tensor]]

#: The steps of a fixed length are written out by default up to the first of these, so that
#: TensorRT fuses across them, and up to the second as the repair of a faulty loop.
MAX_UNROLLED, _MAX_UNROLLED_AS_REPAIR = 16, 64


def scan(step: Step, rows: Tensor, state: Sequence[Tensor]) -> Scanned:
    """The first tensor of the state after each step, stacked on axis 0, and the last state."""
    net, length = rows.net, rows.shape[0]
    if not isinstance(length, int) or length > _MAX_UNROLLED_AS_REPAIR:
        return _loop(step, rows, state)
    if not net.takes("recurrence", "unrolled", by_default=length <= MAX_UNROLLED):
        return _loop(step, rows, state)
    results = []
    for index in range(length):
        state = step(rows.narrow(0, index, 1).reshape(rows.shape[1:]), state)
        results.append(state[0].unsqueeze(0))
    return concat(results, 0), state


def _loop(step: Step, rows: Tensor, state: Sequence[Tensor]) -> Scanned:
    net, length = rows.net, rows.shape[0]
    loop = net.recorder.new_loop()
    count = net.tensor(length, torch.int32)
    net.layers("trip_limit", count, trt.TripLimit.COUNT, loop=loop)
    row = net.layer("iterator", rows, 0, False, loop=loop, shape=rows.shape[1:])
    carried = [net.layer("recurrence", x, loop=loop, shape=x.shape) for x in state]
    following = step(row, carried)
    for pair in zip(carried, following, strict=True):
        net.recorder.apply(CloseRecurrence(*net.recorder.encode(pair)))
    every, last = trt.LoopOutput.CONCATENATE, trt.LoopOutput.LAST_VALUE
    shape = (length, *state[0].shape)
    return (
        net.layer("loop_output", following[0], every, 0, inputs={1: count}, loop=loop, shape=shape),
        [net.layer("loop_output", x, last, 0, loop=loop, shape=x.shape) for x in carried],
    )
