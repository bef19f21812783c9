"""Ops that print tensors and stop the program."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from ipusim.errors import poplar_application_runtime_error
from ipusim.op import Composite, Op
from ipusim.ops.creation import ReplicaIndex
from ipusim.ops.shape import with_rows
from ipusim.types import TensorType, check
from ipusim.value import Value

FloatFormat = Literal["auto", "fixed", "scientific", "none"]
FLOAT_FORMATS: tuple[FloatFormat, ...] = get_args(FloatFormat)
"""In the order of Poplar's enum."""

_EFFECT = "debugging"
"""Shared by all these ops, which keeps them in order: what is printed before an abort does appear."""


class Probe(Op, abstract=True):
    """Calls `record` with its inputs' rows and their team, on whichever thread made them. No file holds this op.

    It needs no other replica, and the passes that change bits ignore it.
    """

    record: Callable[..., Any]
    exact = True
    effect = "probe"


class Printing(Op, abstract=True):
    title: str
    threshold: int = 1000
    """Larger tensors are summarised, unless this is 0."""
    edge_items: int = 3
    line_width: int = 75
    """0 means no limit."""
    digits: int = 8
    """How many digits a float has, before and after the point together."""
    float_format: FloatFormat = "auto"
    separator: str = " "
    brackets: tuple[str, str] = ("[", "]")
    exact = True
    effect = _EFFECT


class Print(Printing):
    """Writes a line or a block to stderr for each replica. The second input is the replica's index."""

    differentiable = False

    def infer(self, x: TensorType, replica: TensorType) -> tuple[()]:
        check(self.float_format in FLOAT_FORMATS, f"The float format {self.float_format!r} is none of {FLOAT_FORMATS}.")
        counts = (self.threshold, self.edge_items, self.line_width, self.digits)
        check(min(counts) >= 0, f"The threshold, edge items, line width and digits cannot be negative: {counts}.")
        return ()

    def run(self, x: np.ndarray, replicas: np.ndarray) -> tuple[()]:
        labelled = replicas.tolist() != [0]
        for replica, row in zip(replicas, with_rows(x, len(replicas))):
            label = f"{self.title} (replica {replica})" if labelled else self.title
            text = self._format(np.asarray(row))
            sys.stderr.write(f"{label}:\n{text}\n" if "\n" in text else f"{label}: {text}\n")
        sys.stderr.flush()
        return ()

    def _format(self, x: np.ndarray) -> str:
        text = np.array2string(
            x,
            max_line_width=self.line_width or sys.maxsize,
            threshold=self.threshold or sys.maxsize,
            edgeitems=self.edge_items,
            separator=self.separator,
            formatter={"float_kind": self._float_formatter(x)} if x.dtype.kind == "f" else None,
        )
        return text.translate({ord("["): self.brackets[0], ord("]"): self.brackets[1]})

    def _float_formatter(self, x: np.ndarray) -> Callable[[Any], str]:
        if self.float_format == "none":
            return f"{{:.{self.digits}g}}".format
        sizes = np.abs(x[np.isfinite(x) & (x != 0)])
        smallest, largest = (float(sizes.min()), float(sizes.max())) if sizes.size else (1.0, 1.0)
        wide_range = largest >= 1e8 or smallest < 1e-4 or largest > 1e3 * smallest
        if self.float_format == "scientific" or (self.float_format == "auto" and wide_range):
            style = f".{max(self.digits - 1, 0)}e"
        else:
            style = f".{max(self.digits - len(str(int(largest))), 0)}f"
        width = len(format(largest, style)) + bool((x < 0).any())
        return f"{{:{width}{style}}}".format


class PrintTensor(Printing, Composite):
    """The identity, which prints its value, its gradient or both."""

    print_value: bool = True
    gradient_title: str | None = None
    """The gradient is printed only if this is given."""

    def expand(self, x: Value) -> Value:
        if self.print_value:
            Print(**{name: getattr(self, name) for name in Print.__match_args__}).apply(x, ReplicaIndex()())
        return x

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        if self.gradient_title is None:
            return dy
        return replace(self, title=self.gradient_title, print_value=True, gradient_title=None)(dy)


class Abort(Op):
    """Stops the program: always, or given an input, if any of its elements is not 0."""

    message: str = "Abort Program: the model reached an abort op."
    exact = True
    effect = _EFFECT
    differentiable = False

    def infer(self, *condition: TensorType) -> tuple[()]:
        check(len(condition) <= 1, f"Expected at most one condition, but got {len(condition)}.")
        return ()

    def run(self, *condition: np.ndarray) -> tuple[()]:
        if all(x.any() for x in condition):
            raise poplar_application_runtime_error(self.message)
        return ()
