"""LSTMs, GRUs and plain RNNs, and their cells. Gates and states are computed in float32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trtcompile.converters.linear import linear
from trtcompile.converters.registry import Result, aten, converter
from trtcompile.converters.shape import chunk, flip, select
from trtcompile.network.loops import scan
from trtcompile.network.tensor import Tensor, concat
from trtcompile.target.quirks import Quirk

State = Sequence[Tensor]

#: A shorter state is filled up with zeros for its matmul.
_MIN_FEATURES = 8


class Weights(NamedTuple):
    """Those of one layer in one direction, in torch's order."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None

    def of_input(self, x: Tensor) -> Tensor:
        """The input's share of the gates, for all steps in one matmul."""
        out = Result(x.net, x.dtype, (*x.shape[:-1], self.input.shape[0]))
        return linear(x, self.input, self.input_bias, out=out)

    def of_hidden(self, h: Tensor) -> Tensor:
        product = _product(h, self.hidden)
        return product if self.hidden_bias is None else product + self.hidden_bias.precise()


#: Is given the weights, the input's share of the gates and the state, and returns the next state.
Cell = Callable[[Weights, Tensor, State], State]


def _product(x: Tensor, weight: Tensor) -> Tensor:
    features = x.shape[-1]
    is_short = isinstance(features, int) and features < _MIN_FEATURES
    if is_short and x.net.target.has(Quirk.SHORT_GATED_CHAIN):
        x, weight = _padded(x), _padded(weight)
    return x.to(weight.dtype).matmul(weight, transpose=True).precise()


def _padded(x: Tensor) -> Tensor:
    zeros = x.net.tensor(0, x.dtype).with_rank(x.ndim)
    return concat([x, zeros.expand((*x.shape[:-1], _MIN_FEATURES - x.shape[-1]))], -1)


def _lstm(weights: Weights, given: Tensor, state: State) -> State:
    h, c = state
    i, f, g, o = chunk(given + weights.of_hidden(h), 4, -1)
    c = f.activation("SIGMOID") * c + i.activation("SIGMOID") * g.activation("TANH")
    h = o.activation("SIGMOID") * c.activation("TANH")
    return h if weights.projection is None else _product(h, weights.projection), c


def _gru(weights: Weights, given: Tensor, state: State) -> State:
    (h,) = state
    (xr, xz, xn), (hr, hz, hn) = chunk(given, 3, -1), chunk(weights.of_hidden(h), 3, -1)
    n = (xn + (xr + hr).activation("SIGMOID") * hn).activation("TANH")
    return (n + (xz + hz).activation("SIGMOID") * (h - n),)


def _plain(activation: str, weights: Weights, given: Tensor, state: State) -> State:
    return ((given + weights.of_hidden(state[0])).activation(activation),)


def _one_step(cell: Cell, x: Tensor, hx: Tensor | State, *parameters: Any) -> Tensor | State:
    weights, state = Weights(*parameters), [each.precise() for each in _listed(hx)]
    results = [each.to(x.dtype) for each in cell(weights, weights.of_input(x), state)]
    return results[0] if isinstance(hx, Tensor) else results


def _layers(
    cell: Cell,
    x: Tensor,
    hx: Tensor | State,
    parameters: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """With dropout in training the op is random, and does not get here."""
    directions = 2 if bidirectional else 1
    each = len(parameters) // (num_layers * directions)
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer in range(num_layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own: list[Any] = list(parameters[index * each : (index + 1) * each])
            weights = Weights(*(own if has_biases else [*own[:2], None, None, *own[2:]]))
            first = [select(state, 0, index).precise() for state in _listed(hx)]
            rows = weights.of_input(flip(x, [0]) if direction else x)
            output, last = scan(functools.partial(cell, weights), rows, first)
            outputs.append((flip(output, [0]) if direction else output).to(x.dtype))
            finals.append([state.to(x.dtype).unsqueeze(0) for state in last])
        x = concat(outputs, -1)
    states = (concat(parts, 0) for parts in zip(*finals, strict=True))
    return [x.transpose(0, 1) if batch_first else x, *states]


def _listed(hx: Tensor | State) -> State:
    return [hx] if isinstance(hx, Tensor) else hx


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": functools.partial(_plain, "TANH"),
    "rnn_relu": functools.partial(_plain, "RELU"),
}
for _name, _cell in _CELLS.items():
    converter(getattr(aten, _name).input)(functools.partial(_layers, _cell))
    converter(getattr(aten, f"{_name}_cell").default)(functools.partial(_one_step, _cell))
