"""One direction of one recurrent layer, and one step of a cell."""

from __future__ import annotations

from typing import cast

from ipusim.ops.activation import Sigmoid, Tanh
from ipusim.ops.matmul import MatMul
from ipusim.ops.recurrent import Recurrence
from ipusim.ops.shape import Transpose
from ipusim.ops.slicing import Split
from ipusim.value import Value, full
from poprep.compiler.layers import unroll

_CELLS = {
    "lstm": ("LSTM", ("Sigmoid", "Tanh", "Tanh"), (0, 3, 1, 2)),
    "gru": ("GRU", ("Sigmoid", "Tanh"), (1, 0, 2)),
    "rnn_tanh": ("RNN", ("Tanh",), (0,)),
    "rnn_relu": ("RNN", ("Relu",), (0,)),
}
"""The op's cell and activations, and which of PyTorch's gates comes at each of its places."""


def layer(kind: str, reverse: bool, x: Value, first: Value, *parameters: Value) -> tuple[Value, Value]:
    """Return the outputs `[time, batch, hidden]`, and the last states in the shape of `first`."""
    cell, activations, order = _CELLS[kind]
    (time, batch, inputs), hidden = x.shape, first.shape[-1]
    width = hidden * len(order)
    outer, inner, *biases = (parameter.astype(x.dtype) for parameter in parameters)
    outer_bias, inner_bias = biases or [full((width,), x.dtype, 0)] * 2
    products = MatMul(transpose_b=True)(x.reshape((time * batch, inputs)), outer).reshape((time, batch, width))
    op = Recurrence(cell, tuple((name, 0.0, 0.0) for name in activations), reverse, linear_before_reset=True)
    return unroll(
        op, products, Transpose((1, 0))(inner), first.astype(x.dtype), outer_bias, inner_bias=inner_bias, order=order
    )


def cell(kind: str, x: Value, outer: Value, inner: Value, *others: Value | None) -> tuple[Value, ...]:
    """Return the next states of an LSTM or a GRU. `others` are the two biases, and then the present states."""
    outer_bias, inner_bias, h, *c = others
    assert h

    def product(a: Value, weight: Value, bias: Value | None) -> Value:
        y = MatMul(transpose_b=True)(a.astype(x.dtype), weight.astype(x.dtype))
        return y + bias.astype(x.dtype) if bias else y

    driven, recalled, hidden, sigmoid = (
        product(x, outer, outer_bias),
        product(h, inner, inner_bias),
        h.shape[1],
        Sigmoid(),
    )
    if kind == "lstm_cell":
        admit, forget, new, output = Split(1, (hidden,) * 4).apply(driven + recalled)
        state = sigmoid(forget) * cast(Value, c[0]).astype(x.dtype) + sigmoid(admit) * Tanh()(new)
        return sigmoid(output) * Tanh()(state), state
    (gates, new), (own_gates, own_new) = (Split(1, (2 * hidden, hidden)).apply(y) for y in (driven, recalled))
    reset, update = Split(1, (hidden, hidden)).apply(sigmoid(gates + own_gates))
    new = Tanh()(new + reset * own_new)
    return ((h.astype(x.dtype) - new) * update + new,)
