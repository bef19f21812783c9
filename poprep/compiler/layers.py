"""The parts of recurrent layers and batch norms that ONNX and PyTorch define alike."""

from __future__ import annotations

from ipusim.kernels import suits_lines
from ipusim.ops.cells import Cells
from ipusim.ops.recurrent import GATES, Recurrence
from ipusim.ops.slicing import Concat, Split, trim
from ipusim.types import INT32, Shape
from ipusim.value import Value, full


def unroll(
    op: Recurrence,
    products: Value,
    weights: Value,
    first: Value,
    bias: Value,
    lengths: Value | None = None,
    inner_bias: Value | None = None,
    peepholes: Value | None = None,
    order: Shape = (),
) -> tuple[Value, Value]:
    """Return h at each time, and the last states in the shape of `first`, which is `[states, batch, hidden]`.

    `products` holds the inputs times their weights, for each time and sequence. `weights` and `inner_bias` are h's.
    `order` has the place of each of ONNX's gates, if they lie in another order.
    """
    (_, batch, hidden), width, dtype = first.shape, weights.shape[1], products.dtype
    time, extra = products.shape[0], peepholes or full((3, hidden), dtype, 0)
    if inner_bias and op.cell == "GRU":  # The reset gate may scale the last bias, so that one cannot join the others.
        extra = trim(inner_bias, 0, 2 * hidden, width)
        inner_bias = Concat(0)(trim(inner_bias, 0, 0, 2 * hidden), full((hidden,), dtype, 0))
    driven = products + (bias + inner_bias if inner_bias else bias)
    if _is_usual(op) and not (lengths or peepholes) and suits_lines(driven.shape, dtype, hidden):
        bias = extra if op.cell == "GRU" and inner_bias else full((hidden,), dtype, 0)
        states, _ = Cells(op.cell, order or tuple(range(GATES[op.cell])), op.reverse).apply(
            driven, weights, bias, first
        )
    else:
        driven, weights = (_reordered(x, order) for x in (driven, weights))
        states = op(driven, weights, extra, first, lengths or full((batch,), INT32, time))
    last = 0 if op.reverse else time - 1
    return trim(states, 1, 0, 1).reshape((time, batch, hidden)), trim(states, 0, last, last + 1).reshape(first.shape)


def _reordered(x: Value, order: Shape) -> Value:
    if len(order) < 2:
        return x
    gates = Split(x.rank - 1, (x.shape[-1] // len(order),) * len(order)).apply(x)
    return Concat(x.rank - 1)(*(gates[place] for place in order))


def _is_usual(op: Recurrence) -> bool:
    names = [name for name, *_ in op.activations]
    is_lstm = op.cell == "LSTM" and names == ["Sigmoid", "Tanh", "Tanh"] and not op.input_forget
    return op.clip is None and (
        is_lstm or (op.cell == "GRU" and names == ["Sigmoid", "Tanh"] and op.linear_before_reset)
    )


def unbiased(variance: Value, x: Value) -> Value:
    """Return a batch's variance for each channel of `x`, with Bessel's correction."""
    count = x.type.size // max(variance.type.size, 1)
    return variance * (count / (count - 1)) if count > 1 else variance


def moved(running: Value, batch: Value, kept: float, taken: float) -> Value:
    """Return a running statistic's next value, computed in the type of the batch's."""
    return (running.astype(batch.dtype) * kept + batch * taken).astype(running.dtype)
