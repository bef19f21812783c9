"""The usual LSTM and GRU in compiled kernels, for all replicas at once. `Recurrence` computes every other variant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim import kernels
from ipusim.op import Op
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import reduce_sum
from ipusim.ops.slicing import Concat, trim
from ipusim.types import FLOAT32, Shape, TensorType, check, check_same_dtype
from ipusim.value import Value, zeros_like

_KEPT = 4  # The vectors that a step keeps for the backward pass.


class _Stepping(Op, abstract=True):
    cell: str
    """LSTM, or GRU with `linear_before_reset`."""
    order: Shape
    """For each gate in ONNX's order, its place in the weights. A GRU's new state comes last."""
    reverse: bool = False

    def time_steps(self, sequence: TensorType, *others: TensorType) -> int:
        return sequence.shape[0]

    def _gates(self, x: np.ndarray) -> list[np.ndarray]:
        parts = _cut(x, x.shape[-1] // len(self.order))
        return [parts[place] for place in self.order]

    def _times(self, count: int) -> range:
        return range(count)[:: -1 if self.reverse else 1]


class Cells(_Stepping):
    """The states after each time step, `[time, states, batch, hidden]`, and the gates that the gradient needs.

    The inputs are those of `Recurrence`, but `bias` is the one that a GRU's reset gate scales. An LSTM ignores it.
    """

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType, initial: TensorType) -> list[TensorType]:
        check_same_dtype(x, weights, bias, initial)
        check(x.size and x.dtype.itemsize <= 4, f"Expected a sequence of 16-bit or 32-bit floats, but got {x}.")
        time, batch, _ = x.shape
        return [x.with_shape((time, *initial.shape)), TensorType((time, batch, _KEPT * initial.shape[-1]), FLOAT32)]

    def run(self, x: np.ndarray, weights: np.ndarray, bias: np.ndarray, state: np.ndarray) -> list[np.ndarray]:
        rows, (time, batch, width), hidden = max(map(len, (x, weights, bias, state))), x.shape[1:], state.shape[-1]
        states = np.empty((rows, time, *state.shape[1:]), FLOAT32)
        gates, recalled = (
            np.empty((rows, time, batch, _KEPT * hidden), FLOAT32),
            np.empty((rows, batch, width), FLOAT32),
        )
        multiply, formula = kernels.multiplier(weights), _lstm if self.cell == "LSTM" else _gru
        for t in self._times(time):
            multiply(state[:, 0], recalled)
            given = [*self._gates(x[:, t]), *self._gates(recalled), state[:, -1], bias[:, None]]
            state = states[:, t]
            kernels.for_each_line(formula, [*state.swapaxes(0, 1), *_cut(gates[:, t], hidden)], given)
        return [states, gates]

    def grad(self, dys: tuple[Value | None, ...], *saved: Value) -> tuple[Value | None, ...]:
        _, weights, _, initial, states, gates = saved
        (time, _, batch, hidden), width = states.shape, weights.shape[1]
        dx, *recalled, dinitial = CellsGrad(self.cell, self.order, self.reverse).apply(
            dys[0] or zeros_like(states), weights, initial, states, gates
        )
        drecalled, first, outputs = (
            (*recalled, dx)[0],
            trim(initial, 0, 0, 1),
            trim(states, 1, 0, 1).reshape((time, batch, hidden)),
        )
        earlier = (trim(outputs, 0, 1, time), first) if self.reverse else (first, trim(outputs, 0, 0, time - 1))
        read, drecalled = Concat(0)(*earlier).reshape((time * batch, hidden)), drecalled.reshape((time * batch, width))
        dbias = reduce_sum(trim(drecalled, 1, 2 * hidden, width), (0,)) if recalled else None
        return dx, MatMul(transpose_a=True)(read, drecalled), dbias, dinitial

    def is_compiled(self, *inputs: TensorType) -> bool:
        return True

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * inputs[0].size * inputs[1].shape[0]


class CellsGrad(_Stepping):
    """The gradients of the sequence, of a GRU's products with the weights, and of the initial state."""

    def infer(
        self, dstates: TensorType, weights: TensorType, initial: TensorType, *saved: TensorType
    ) -> list[TensorType]:
        dx = dstates.with_shape((dstates.shape[0], initial.shape[1], weights.shape[1]))
        return [dx, initial] if self.cell == "LSTM" else [dx, dx, initial]

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        dstates, weights, initial, states, gates = inputs
        rows, (time, count, batch, hidden), is_lstm = max(map(len, inputs)), states.shape[1:], self.cell == "LSTM"
        results = [np.empty((rows, time, batch, weights.shape[-1]), FLOAT32) for _ in range(1 if is_lstm else 2)]
        # What reaches the previous state through the weights, and what reaches it directly.
        kernels.assign(passed := np.empty((rows, 2, batch, hidden), FLOAT32), 0)
        multiply, times = kernels.multiplier(weights.mT), self._times(time)
        for t in reversed(times):
            before = initial if t == times[0] else states[:, t - times.step]
            outputs = [*(part for x in results for part in self._gates(x[:, t])), passed[:, 1]]
            given = [passed[:, 0], *dstates[:, t].swapaxes(0, 1), *_cut(gates[:, t], hidden), before[:, -1]]
            kernels.for_each_line(
                _lstm_back if is_lstm else _gru_back, outputs, [*given, *[states[:, t, -1]] * is_lstm]
            )
            multiply(results[-1][:, t], passed[:, 0])
        return [*results, passed if count == 2 else kernels.evaluate(_sum, passed[:, :1], passed[:, 1:])]

    def is_compiled(self, *inputs: TensorType) -> bool:
        return True

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * outputs[0].size * inputs[1].shape[0]


def _cut(x: np.ndarray, hidden: int) -> list[np.ndarray]:
    return [x[..., first : first + hidden] for first in range(0, x.shape[-1], hidden)]


def _lstm(h: Any, c: Any, admit: Any, output: Any, forget: Any, new: Any, *inputs: Any) -> None:
    for gate, driven, recalled in zip((admit, output, forget), inputs, inputs[4:]):
        gate.store((driven + recalled).sigmoid())
    new.store((inputs[3] + inputs[7]).tanh())
    c.store(forget * inputs[8] + admit * new)
    h.store(output * c.tanh())


def _lstm_back(dadmit: Any, doutput: Any, dforget: Any, dnew: Any, dc: Any, *inputs: Any) -> None:
    from_later, dh, given_dc, admit, output, forget, new, before, c = inputs
    doutput.store(c.tanh())
    dh, squashed = dh + from_later, doutput
    dc.store(dc + given_dc + dh * output * (1 - squashed * squashed))
    doutput.store(dh * squashed * output * (1 - output))
    dadmit.store(dc * new * admit * (1 - admit))
    dforget.store(dc * before * forget * (1 - forget))
    dnew.store(dc * admit * (1 - new * new))
    dc.store(dc * forget)


def _gru(h: Any, update: Any, reset: Any, new: Any, recalled: Any, *inputs: Any) -> None:
    for gate, driven, product in zip((update, reset), inputs, inputs[3:]):
        gate.store((driven + product).sigmoid())
    recalled.store(inputs[5] + inputs[7])
    new.store((inputs[2] + reset * recalled).tanh())
    h.store((inputs[6] - new) * update + new)


def _gru_back(dupdate: Any, dreset: Any, dnew: Any, *others: Any) -> None:
    *dproducts, dh, from_later, given_dh, update, reset, new, recalled, before = others
    dh.store(dh + from_later + given_dh)
    dnew.store(dh * (1 - update) * (1 - new * new))
    dupdate.store(dh * (before - new) * update * (1 - update))
    dreset.store(dnew * recalled * reset * (1 - reset))
    for dproduct, value in zip(dproducts, (dupdate, dreset, dnew * reset)):
        dproduct.store(value)
    dh.store(dh * update)


def _sum(a: Any, b: Any) -> Any:
    return a + b
