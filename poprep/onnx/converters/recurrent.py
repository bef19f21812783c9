"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipusim.ops.elementwise import where
from ipusim.ops.matmul import matmul
from ipusim.ops.recurrent import ACTIVATIONS, GATES, Activation, Recurrence
from ipusim.ops.shape import Transpose, move_axis
from ipusim.ops.slicing import Concat, trim
from ipusim.types import Shape, check
from ipusim.value import Value, constant, full
from poprep.compiler.layers import unroll
from poprep.onnx.limits import check_popart_limit
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_DEFAULT_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_POPART_ACTIVATIONS = ("HardSigmoid", "Relu", "Sigmoid", "Tanh")
_DEFAULT_PARAMETERS = {
    "Affine": (1.0, 0.0),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (1.0, 1.0),
    "ThresholdedRelu": (1.0,),
}


@converts("RNN", "GRU", "LSTM")
def recurrent_layer(node: OnnxNode, x: Value, w: Value, r: Value, *optional: Value | None) -> list[Value]:
    bias, lengths, first_h, first_c, peepholes = (*optional, *[None] * 5)[:5]
    cell, batch_first = node.op_type, node.get("layout", 0) == 1
    ops = _recurrences(node)
    check(x.rank == r.rank == 3, f"The input, {x.type}, and the recurrent weights, {r.type}, must have rank 3.")
    if batch_first:
        x = move_axis(x, 1, 0)
        first_h, first_c = (state and move_axis(state, 1, 0) for state in (first_h, first_c))
    count, hidden, batch = len(ops), r.shape[2], x.shape[1]
    width, given = GATES[cell] * hidden, node.get("hidden_size", hidden)
    check(given == hidden, f"The hidden_size attribute, {given}, does not match the recurrent weights, {r.type}.")
    w, r = _shaped("W", w, (count, width, x.shape[2]), x), _shaped("R", r, (count, width, hidden), x)
    bias, peepholes = _shaped("B", bias, (count, 2 * width), x), _shaped("P", peepholes, (count, 3 * hidden), x)
    initial = [("initial_h", first_h), ("initial_c", first_c)][: 1 + (cell == "LSTM")]
    firsts = [_shaped(name, state, (count, batch, hidden), x) for name, state in initial]
    directions = []
    for index, op in enumerate(ops):
        own, extra = _item(bias, index), _item(peepholes, index).reshape((3, hidden))
        weights = (Transpose((1, 0))(_item(matrices, index)) for matrices in (w, r))
        first = _stacked([_item(state, index) for state in firsts], 0)
        biases = trim(own, 0, 0, width), trim(own, 0, width, 2 * width)
        directions.append(_unroll(op, x, *weights, first, *biases, extra, lengths=lengths))
    sequences, *finals = zip(*directions)
    y, states = _stacked(sequences, 1), [_stacked(final, int(batch_first)) for final in finals]
    return [move_axis(y, 2, 0) if batch_first else y, *states]


@converts("LSTM", domain=GRAPHCORE)
def graphcore_lstm(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    first: Value | None = None,
    lengths: Value | None = None,
) -> list[Value]:
    """Weights are `[4, inputs + hidden, hidden]`, with the gates in Poplar's order: forget, input, cell, output."""
    check(x.rank == weights.rank == 3, f"The input, {x.type}, and the weights, {weights.type}, must have rank 3.")
    (_, batch, inputs), hidden = x.shape, weights.shape[2]

    def in_onnx_order(gates: Value) -> Value:
        return Concat(gates.rank - 2)(*(_item(gates, index) for index in (1, 3, 0, 2)))

    joined = in_onnx_order(_shaped("weights", weights, (4, inputs + hidden, hidden), x))
    y, last_h, last_c = _unroll(
        _recurrences(node)[0],
        x,
        trim(joined, 0, 0, inputs),
        trim(joined, 0, inputs, inputs + hidden),
        _shaped("initial state", first, (2, batch, hidden), x),
        in_onnx_order(_shaped("biases", bias, (4, hidden), x)),
        lengths=lengths,
    )
    return [y if node.get("outputFullSequence", 1) else last_h, last_c]


def _recurrences(node: OnnxNode) -> list[Recurrence]:
    """One op for each direction."""
    direction = node.get("direction", "forward")
    check(direction in _DIRECTIONS, f"Unknown direction '{direction}'. Use one of {', '.join(_DIRECTIONS)}.")
    if node.op_type == "RNN":
        check_popart_limit(node, direction == "forward", f"RNN only supports the forward direction, not {direction}.")
    for name in ("activation_alpha", "activation_beta", "clip"):
        check_popart_limit(node, not node.get(name), f"The {node.op_type} attribute {name} is not supported.")
    reversals, defaults = _DIRECTIONS[direction], _DEFAULT_ACTIVATIONS[node.op_type]
    activations, each = _activations(node, node.get("activations", defaults * len(reversals))), len(defaults)
    check(
        len(activations) in (each * len(reversals), each * 2),  # ONNX's own default for an RNN lists both directions.
        f"{node.op_type} only supports {each} activation{'s' * (each > 1)} a direction, but got {len(activations)}.",
    )
    options = node.get("clip"), bool(node.get("linear_before_reset")), bool(node.get("input_forget"))
    return [
        Recurrence(node.op_type, activations[index * each : (index + 1) * each], reverse, *options)
        for index, reverse in enumerate(reversals)
    ]


def _activations(node: OnnxNode, names: tuple[str, ...]) -> tuple[Activation, ...]:
    """Each function that has an alpha or a beta takes the next one."""
    spellings = {name.lower(): name for name in ACTIVATIONS}
    supplies = [iter(node.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    activations = []
    for given in names:
        check(given.lower() in spellings, f"The activation '{given}' is not supported. Use {', '.join(ACTIVATIONS)}.")
        name = spellings[given.lower()]
        check_popart_limit(node, name in _POPART_ACTIVATIONS, f"The activation '{name}' is not supported.")
        alpha, beta, *_ = *map(next, supplies, _DEFAULT_PARAMETERS.get(name, ())), 0.0, 0.0
        activations.append((name, alpha, beta))
    return tuple(activations)


def _unroll(op: Recurrence, x: Value, *parameters: Value, lengths: Value | None) -> list[Value]:
    """Return h at each time, with zeros beyond a sequence's length, and then each final state."""
    (time, batch, _), (outer, inner, first, bias, *others) = x.shape, parameters
    check(time, "The sequences are empty. Give the input at least one time step.")
    check(lengths is None or lengths.shape == (batch,), f"Expected a sequence length for each of {batch} sequences.")
    inner_bias, peepholes, *_ = *others, None, None
    y, last = unroll(op, matmul(x, outer), inner, first, bias, lengths, inner_bias, peepholes)
    if lengths:
        y = where(constant(np.arange(time, dtype=lengths.dtype)[:, None, None]) < lengths.reshape((batch, 1)), y, 0)
    return [y, *(_item(last, index) for index in range(last.shape[0]))]


def _shaped(name: str, given: Value | None, shape: Shape, x: Value) -> Value:
    """Check an input's shape. One that is left out is zero."""
    if given is None:
        return full(shape, x.dtype, 0)
    check(given.shape == shape, f"With the input {x.type}, {name} must have shape {list(shape)}, not {given.type}.")
    return given


def _item(x: Value, index: int) -> Value:
    return trim(x, 0, index, index + 1).reshape(x.shape[1:])


def _stacked(xs: Sequence[Value], axis: int) -> Value:
    layers = [x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in xs]
    return Concat(axis)(*layers) if len(layers) > 1 else layers[0]
