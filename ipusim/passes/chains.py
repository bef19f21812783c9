"""Chains of elementwise ops as one op: compiled, or run in pieces that fit in cache and spread over the pool."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from ipusim import kernels
from ipusim.formats import Overflow, round_to
from ipusim.kernels import current_recording
from ipusim.op import Op
from ipusim.ops.arithmetic import Decay
from ipusim.ops.elementwise import Add, Cast, Elementwise, Mul, Neg, Sub, aligned, formula_of
from ipusim.ops.random import RoundWithKeys
from ipusim.pool import map_shares
from ipusim.types import FLOAT32, Shape, TensorType

_PIECE_ELEMENTS = 1 << 17
CACHED_ELEMENTS = 1 << 18


class Link(NamedTuple):
    """One op of a chain. Its operands index the chain's inputs, followed by the results of the earlier links."""

    op: Elementwise
    operands: tuple[int, ...]
    carrier: np.dtype
    rounds_to: np.dtype | None
    ufunc: np.ufunc | None
    reusable: int | None
    """An operand that an earlier link allocated, which this one may overwrite."""


class Chain(Op):
    """Elementwise ops in a row. Each one's result, but the last, is read only once, by a later one."""

    links: tuple[Link, ...]
    shape: Shape
    overflow: Overflow
    has_formula: bool
    """It reads and writes float32 alone, and one compiled loop can give the bits that NumPy gives."""
    overwrites = 0
    exact = True  # The links do their own rounding.

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        shape = (max(map(len, inputs)), *self.shape)
        if current_recording.get():
            return kernels.evaluate(self.formula, *aligned(inputs), out=np.empty(shape, FLOAT32))
        if math.prod(shape) <= CACHED_ELEMENTS:
            return self._compute(aligned(inputs), None)
        return self._fill(np.empty(shape, self.links[-1].carrier), inputs)

    def run_in_place(self, *inputs: np.ndarray) -> np.ndarray:
        is_small = inputs[0].size <= CACHED_ELEMENTS
        return self.run(*inputs) if is_small or current_recording.get() else self._fill(inputs[0], inputs)

    def is_compiled(self, *inputs: TensorType) -> bool:
        return self.has_formula

    @cached_property
    def formula(self) -> Callable[..., Any]:
        steps = tuple((formula_of(link.op), link.operands, link.rounds_to) for link in self.links)
        return _composed(steps, self.overflow)

    def _fill(self, result: np.ndarray, inputs: tuple[np.ndarray, ...]) -> np.ndarray:
        arrays = aligned(inputs)

        def compute(pieces: Sequence[tuple[slice, ...]]) -> None:
            for piece in pieces:
                parts = [x[tuple(s if n > 1 else slice(None) for s, n in zip(piece, x.shape))] for x in arrays]
                out = result[piece]
                if (computed := self._compute(parts, out)) is not out:
                    out[...] = computed

        map_shares(compute, _pieces(result.shape))
        return result

    def _compute(self, values: list[np.ndarray], out: np.ndarray | None) -> np.ndarray:
        """Append each link's result to `values`. The last goes straight into `out` if its op allows."""
        for link in self.links:
            op, operands, dtype, rounds_to, ufunc, reusable = link
            arguments = [values[index] for index in operands]
            if ufunc and out is not None and link is self.links[-1]:
                result = ufunc(*arguments, out=out, casting="unsafe")
            elif ufunc and reusable is not None and all(len(x) <= len(values[reusable]) for x in arguments):
                result = ufunc(*arguments, out=values[reusable], casting="unsafe")
            else:
                result = np.asarray(op.compute(*arguments), dtype, order="C")
            values.append(result if rounds_to is None else round_to(result, rounds_to, self.overflow))
        return values[-1]


class CompiledChain(Chain):
    """A chain so large that it always runs as one compiled loop. Another does so only in a routine."""

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return self._fill(np.empty((max(map(len, inputs)), *self.shape), FLOAT32), inputs)

    def run_in_place(self, *inputs: np.ndarray) -> np.ndarray:
        return self._fill(inputs[0], inputs)

    def is_compiled(self, *inputs: TensorType) -> bool:
        return True

    def _fill(self, result: np.ndarray, inputs: tuple[np.ndarray, ...]) -> np.ndarray:
        return kernels.evaluate(self.formula, *aligned(inputs), out=result)

    @cached_property
    def rounds(self) -> bool:
        return any(link.rounds_to is not None or isinstance(link.op, RoundWithKeys) for link in self.links)

    @cached_property
    def decayed(self) -> list[tuple[int, int]]:
        """Pairs of inputs where only a `Decay` by the second reads the first."""
        readers = Counter(index for link in self.links for index in link.operands)
        first_link = len(readers) - (len(self.links) - 1)  # Every input is read, and every result but the last.
        pairs = []
        for old, factor in (link.operands for link in self.links if isinstance(link.op, Decay)):
            if old >= first_link and isinstance(self.links[old - first_link].op, Cast):
                (old,) = self.links[old - first_link].operands
            if max(old, factor) < first_link and readers[old] == 1:
                pairs.append((old, factor))
        return pairs

    @cached_property
    def is_linear(self) -> bool:
        """Tell whether a value that is not finite, anywhere in the chain, is sure to make the result so."""
        return all(isinstance(link.op, Add | Sub | Mul | Neg | Cast | RoundWithKeys) for link in self.links)


@cache
def _composed(steps: tuple[tuple[Any, Shape, np.dtype | None], ...], overflow: Overflow) -> Callable[..., Any]:
    """Equal chains get one function, and so one kernel."""

    def formula(*inputs: Any) -> Any:
        values = list(inputs)
        for step, operands, rounds_to in steps:
            value = step(*(values[index] for index in operands))
            values.append(value if rounds_to is None else value.rounded(rounds_to, overflow))
        return values[-1]

    return formula


def _pieces(shape: Shape) -> list[tuple[slice, ...]]:
    """Cut an array into contiguous pieces of at most `_PIECE_ELEMENTS`."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= _PIECE_ELEMENTS)
    step = _PIECE_ELEMENTS // math.prod(shape[axis + 1 :])
    return [
        (*(slice(i, i + 1) for i in outer), slice(start, start + step))
        for outer in np.ndindex(shape[:axis])
        for start in range(0, shape[axis], step)
    ]
