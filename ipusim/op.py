"""What an op is: attributes, type inference, a kernel and a gradient, in one class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass
from inspect import get_annotations
from typing import Any, ClassVar

import numpy as np
from typing_extensions import dataclass_transform

from ipusim.emitter import OPS, current_emitter, emitting
from ipusim.errors import popart_exception, popart_internal_exception
from ipusim.types import TensorType
from ipusim.value import Value


@dataclass_transform(frozen_default=True)
class Op:
    """Subclasses are frozen dataclasses whose fields, the attributes, are hashable plain data.

    Calling an op on values adds it to whatever is being built (see `emitting`).
    """

    exact: ClassVar[bool] = False
    """The kernel only moves or selects values, so a 16-bit result needs no rounding and costs no FLOPs."""
    differentiable: ClassVar[bool] = True
    """False stops gradients here. A differentiable op without a `grad` is an error, never a silent zero."""
    overwrites: ClassVar[int | None] = None
    """The input that `run_in_place` may turn into the result."""
    writes_part: ClassVar[bool] = False
    """`run_in_place` touches only part of that input, so the engine takes care to avoid copying the rest."""
    effect: ClassVar[str | None] = None
    """What the op touches outside its outputs. Ops with the same effect keep their order and are never pruned."""
    regions: ClassVar[tuple[Any, ...]] = ()
    """The parts of a Program that the op runs, as a loop does its body."""

    def __init_subclass__(cls, abstract: bool = False) -> None:
        # Making a dataclass takes a millisecond of every rank's start, and most ops add nothing to their base's.
        adds_fields = any("ClassVar" not in str(kind) for kind in get_annotations(cls).values())
        if (
            adds_fields
            or len(cls.__bases__) > 1
            or {"__post_init__", "__eq__"} & set(vars(cls))
            or not is_dataclass(cls)
        ):
            dataclass(frozen=True)(cls)
        # An op with its own `run` must not inherit `is_compiled`, which describes its base's kernel.
        if "run" in vars(cls) and "is_compiled" not in vars(cls):
            cls.is_compiled = Op.is_compiled  # type: ignore[method-assign]
        if not abstract:
            OPS[cls.__name__] = cls

    def infer(self, *inputs: Any, **_: Any) -> TensorType | Sequence[TensorType]:
        """Return the output types for the given input types, or refuse them (see `types.check`)."""
        raise NotImplementedError

    def run(self, *inputs: Any, **_: Any) -> np.ndarray | Sequence[np.ndarray]:
        """The kernel. Each array is C-contiguous, must not be written to, and has a leading axis of 1 or n rows.

        A row of the result must have the same bits however many rows run together. Ops that gain nothing from
        seeing many rows define `run_row` instead.
        """
        count = max(map(len, inputs), default=1)
        rows = [self.run_row(*(x[i % len(x), ...] for x in inputs)) for i in range(count)]
        return [np.stack(column) for column in zip(*rows)] if isinstance(rows[0], tuple | list) else np.stack(rows)

    def run_row(self, *inputs: Any, **_: Any) -> np.ndarray | Sequence[np.ndarray]:
        """The kernel for one replica, without the row axis."""
        raise popart_internal_exception(f"{self.name} has no kernel.")

    def run_in_place(self, *inputs: Any, **_: Any) -> np.ndarray:
        """Like `run`, when input `overwrites` has the result's shape and dtype and nobody else holds it."""
        raise NotImplementedError

    def is_compiled(self, *inputs: Any, **_: Any) -> bool:
        """Tell whether, for these types, `run` reaches data only through the kernels of `ipusim.kernels`.

        The engine may then record those calls once, and replay them without Python.
        """
        return False

    def time_steps(self, *inputs: Any, **_: Any) -> int:
        """How many times in a row `run` calls its kernels and reads its weights, as a recurrent layer does."""
        return 1

    def grad(self, *arguments: Any, **_: Any) -> Value | Sequence[Value | None] | None:
        """Given `(dy, *inputs, *outputs)`, build the gradient of each input from other ops; None means no gradient.

        With several outputs `dy` is a tuple, with None for each output that no gradient reaches.
        """
        raise popart_exception(f"{self.name} has no gradient. Keep it off the path from the weights to the loss.")

    def write_back(self, *arguments: Any, **_: Any) -> Value | Sequence[Value]:
        """For ops that can be views: given `(new value of the view, *bases)`, build the new value of each base."""
        raise popart_exception(f"The result of {self.name} is a view that cannot be written to. Copy it first.")

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        """Arithmetic operations on one replica, for the cost model."""
        return 0 if self.exact else max((t.size for t in (*inputs, *outputs)), default=0)

    @property
    def name(self) -> str:
        return type(self).__name__

    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        return as_tuple(self.infer(*inputs))

    def apply(self, *inputs: Value) -> tuple[Value, ...]:
        return current_emitter().emit(self, inputs)

    def __call__(self, *inputs: Value) -> Value:
        (output,) = self.apply(*inputs)
        return output


class Composite(Op, abstract=True):
    """An op that is one node of a Graph, with a gradient of its own, but lowers to other ops."""

    def expand(self, *inputs: Any, **_: Any) -> Value | Sequence[Value]:
        raise NotImplementedError

    def infer(self, *inputs: Any, **_: Any) -> TensorType | Sequence[TensorType]:
        with emitting(_TypeTracer()) as tracer:
            return [value.type for value in as_tuple(self.expand(*map(tracer.placeholder, inputs)))]


class _TypeTracer:
    def placeholder(self, type: TensorType) -> Value:
        return Value(type)

    def emit(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(map(self.placeholder, op.output_types([x.type for x in inputs])))

    def constant(self, data: np.ndarray) -> Value:
        return self.placeholder(TensorType(data.shape, data.dtype))


def as_tuple(result: Any) -> tuple[Any, ...]:
    """Rules with one output return it bare; this gives every rule's result one form."""
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)
