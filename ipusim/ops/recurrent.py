"""Recurrent layers: one loop over time, forwards for values and backwards for gradients, around three kinds of cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple

import numpy as np
import scipy  # `scipy.special` is slow to import, and this loads it only at first use.

from ipusim.op import Op
from ipusim.types import TensorType, check, check_float, check_same_dtype
from ipusim.value import Value

Activation = tuple[str, float, float]
"""A name in `ACTIVATIONS`, with its alpha and beta."""

ACTIVATIONS: dict[str, tuple[Callable[..., np.ndarray], Callable[..., np.ndarray | float]]] = {
    "Affine": (lambda x, a, b: a * x + b, lambda x, y, a, b: a),
    "Elu": (lambda x, a, b: np.where(x < 0, a * np.expm1(x), x), lambda x, y, a, b: np.where(x < 0, y + a, 1)),
    "HardSigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), lambda x, y, a, b: a * ((y > 0) & (y < 1))),
    "LeakyRelu": (lambda x, a, b: np.where(x < 0, a * x, x), lambda x, y, a, b: np.where(x < 0, a, 1)),
    "Relu": (lambda x, a, b: np.maximum(x, 0), lambda x, y, a, b: x > 0),
    "ScaledTanh": (lambda x, a, b: a * np.tanh(b * x), lambda x, y, a, b: a * b / np.cosh(b * x) ** 2),
    "Sigmoid": (lambda x, a, b: scipy.special.expit(x), lambda x, y, a, b: y * (1 - y)),
    "Softplus": (lambda x, a, b: np.logaddexp(x, 0), lambda x, y, a, b: scipy.special.expit(x)),
    "Softsign": (lambda x, a, b: x / (1 + np.abs(x)), lambda x, y, a, b: (1 - np.abs(y)) ** 2),
    # Near saturation the slope depends on the last bit of y, which NumPy's float32 tanh often gets wrong.
    "Tanh": (lambda x, a, b: np.tanh(x, dtype=np.float64).astype(x.dtype), lambda x, y, a, b: 1 - y * y),
    "ThresholdedRelu": (lambda x, a, b: np.where(x > a, x, 0), lambda x, y, a, b: x > a),
}
"""Each function, and its slope at the input x that gave y."""

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}

_Arrays = Sequence[np.ndarray]
_Step = tuple[_Arrays, Callable[..., tuple[np.ndarray, np.ndarray, np.ndarray | float, _Arrays]]]
"""The next state, and the function from its gradient to those of `(projected, weights, extra, state)`."""


class _Gate:
    """An activation of clipped inputs, which remembers what its gradient needs."""

    def __init__(self, x: np.ndarray, activation: Activation, clip: float | None) -> None:
        name, *self.parameters = activation
        function, self.slope = ACTIVATIONS[name]
        self.x = x if clip is None else np.clip(x, -clip, clip)
        self.unclipped = True if clip is None else self.x == x
        self.y = function(self.x, *self.parameters)

    def back(self, dy: np.ndarray) -> np.ndarray:
        return (dy * self.slope(self.x, self.y, *self.parameters) * self.unclipped).astype(dy.dtype, copy=False)


class _Recurrent(Op, abstract=True):
    cell: str
    """RNN, GRU or LSTM, with ONNX's equations and order of gates."""
    activations: tuple[Activation, ...]
    reverse: bool = False
    clip: float | None = None
    linear_before_reset: bool = False
    input_forget: bool = False

    def _times(self, count: int) -> range:
        return range(count)[:: -1 if self.reverse else 1]

    def _gate(self, index: int, x: np.ndarray) -> _Gate:
        return _Gate(x, self.activations[index], self.clip)

    def _step(self, x: np.ndarray, weights: np.ndarray, extra: np.ndarray, state: np.ndarray) -> _Step:
        cells: dict[str, Callable[..., _Step]] = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}
        return cells[self.cell](x, weights, extra, *state)

    def _rnn(self, x: np.ndarray, weights: np.ndarray, _: np.ndarray, h: np.ndarray) -> _Step:
        gate = self._gate(0, x + h @ weights)

        def back(dh: np.ndarray) -> tuple:
            dx = gate.back(dh)
            return dx, h.T @ dx, 0, [dx @ weights.T]

        return [gate.y], back

    def _gru(self, x: np.ndarray, weights: np.ndarray, bias: np.ndarray, h: np.ndarray) -> _Step:
        size, linear = h.shape[1], self.linear_before_reset
        gate_weights, new_weights = weights[:, : 2 * size], weights[:, 2 * size :]
        gates = self._gate(0, x[:, : 2 * size] + h @ gate_weights)
        update, reset = gates.y[:, :size], gates.y[:, size:]
        read = h if linear else reset * h
        recalled = read @ new_weights + bias
        new = self._gate(1, x[:, 2 * size :] + (reset * recalled if linear else recalled))

        def back(dh: np.ndarray) -> tuple:
            dnew = new.back(dh * (1 - update))
            drecalled = dnew * reset if linear else dnew
            dread = drecalled @ new_weights.T
            dgates = gates.back(np.hstack([dh * (h - new.y), dnew * recalled if linear else dread * h]))
            dprevious = dh * update + dgates @ gate_weights.T + (dread if linear else dread * reset)
            dweights = np.hstack([h.T @ dgates, read.T @ drecalled])
            return np.hstack([dgates, dnew]), dweights, drecalled.sum(0), [dprevious]

        return [(h - new.y) * update + new.y], back

    def _lstm(self, x: np.ndarray, weights: np.ndarray, peepholes: np.ndarray, h: np.ndarray, c: np.ndarray) -> _Step:
        # The cell's terms can nearly cancel, so compute in float64 and round once in each step.
        gates = (x + h @ weights).astype(np.float64)
        to_input, to_output, to_forget, to_new = gates.reshape(len(h), 4, h.shape[1]).swapaxes(0, 1)
        peep_input, peep_output, peep_forget = peepholes
        admit, forget = self._gate(0, to_input + peep_input * c), self._gate(0, to_forget + peep_forget * c)
        new, kept = self._gate(1, to_new), 1 - admit.y if self.input_forget else forget.y
        cell = kept * c + admit.y * new.y
        output, squashed = self._gate(0, to_output + peep_output * cell), _Gate(cell, self.activations[2], None)

        def back(dh: np.ndarray, dcell: np.ndarray) -> tuple:
            doutput = output.back(dh * squashed.y)
            dcell = dcell + squashed.back(dh * output.y) + doutput * peep_output
            dadmit = admit.back(dcell * (new.y - c if self.input_forget else new.y))
            dforget = np.zeros_like(c) if self.input_forget else forget.back(dcell * c)
            dx = np.hstack([dadmit, doutput, dforget, new.back(dcell * admit.y)]).astype(x.dtype)
            dpeepholes = np.stack([dadmit * c, doutput * cell, dforget * c]).sum(1)
            return (
                dx,
                h.T @ dx,
                dpeepholes,
                [dx @ weights.T, dcell * kept + dadmit * peep_input + dforget * peep_forget],
            )

        return [output.y * squashed.y, cell], back


class Recurrence(_Recurrent):
    """The state after each time step, `[time, states, batch, hidden]`. An LSTM has two states, h and c.

    The inputs are the sequence after its input weights and biases, `[time, batch, gates * hidden]`; the recurrent
    weights, `[hidden, gates * hidden]`; `extra`, which is a GRU's last recurrent bias or an LSTM's three peepholes;
    the initial state; and each sequence's length, beyond which its state does not change.
    """

    def infer(
        self, x: TensorType, weights: TensorType, extra: TensorType, initial: TensorType, lengths: TensorType
    ) -> TensorType:
        check_float(x)
        check_same_dtype(x, weights, extra, initial)
        check(lengths.dtype.kind in "iu", f"Sequence lengths must be integers, but they are {lengths.dtype.name}.")
        return x.with_shape((x.shape[0], *initial.shape))

    def run_row(
        self, x: np.ndarray, weights: np.ndarray, extra: np.ndarray, state: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        states = np.empty((len(x), *state.shape), x.dtype)
        for t in self._times(len(x)):
            states[t] = np.where((t < lengths)[:, None], self._step(x[t], weights, extra, state)[0], state)
            state = states[t]
        return states

    def grad(self, dstates: Value, *saved: Value) -> tuple[Value | None, ...]:
        return *RecurrenceGrad(*astuple(self)).apply(dstates, *saved), None

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * inputs[0].size * inputs[1].shape[0]


class RecurrenceGrad(_Recurrent):
    """Each step's gates are computed again from the state before it, so the forward pass keeps only its states."""

    def infer(self, dstates: TensorType, *saved: TensorType) -> Sequence[TensorType]:
        return saved[:4]

    def run_row(self, dstates: np.ndarray, *saved: np.ndarray) -> tuple[np.ndarray, ...]:
        x, weights, extra, initial, lengths, states = saved
        dx, dweights, dextra, dstate = map(np.zeros_like, (x, weights, extra, initial))
        times = self._times(len(x))
        for t in reversed(times):
            _, back = self._step(x[t], weights, extra, initial if t == times[0] else states[t - times.step])
            running, dstate = (t < lengths)[:, None], dstate + dstates[t]
            dx[t], step_dweights, step_dextra, dprevious = back(*np.where(running, dstate, 0))
            dweights += step_dweights
            dextra += step_dextra
            np.copyto(dstate, dprevious, where=running)
        return dx, dweights, dextra, dstate

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 4 * outputs[0].size * outputs[1].shape[0]
