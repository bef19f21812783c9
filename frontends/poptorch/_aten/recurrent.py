"""One direction of one recurrent layer."""

from __future__ import annotations

from ipusim.ops.matmul import MatMul
from ipusim.ops.recurrent import Recurrence
from ipusim.ops.shape import Transpose
from ipusim.ops.slicing import Concat, Split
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

    def reordered(parameter: Value) -> Value:
        gates = Split(0, (hidden,) * len(order)).apply(parameter.astype(x.dtype))
        return Concat(0)(*(gates[index] for index in order))

    outer, inner, *biases = map(reordered, parameters)
    outer_bias, inner_bias = biases or [full((width,), x.dtype, 0)] * 2
    products = MatMul(transpose_b=True)(x.reshape((time * batch, inputs)), outer).reshape((time, batch, width))
    op = Recurrence(cell, tuple((name, 0.0, 0.0) for name in activations), reverse, linear_before_reset=True)
    return unroll(op, products, Transpose((1, 0))(inner), first.astype(x.dtype), outer_bias, inner_bias=inner_bias)
