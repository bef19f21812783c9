"""The bases of all elementwise ops, and arithmetic and comparison."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from ipusim.formats import carrier
from ipusim.op import Op
from ipusim.ops.shape import unbroadcast, with_rank
from ipusim.types import BOOL, TensorType, broadcast_shape, check, check_float, check_same_dtype, is_float
from ipusim.value import Value, zeros_like


class Elementwise(Op, abstract=True):
    """Each result element depends only on the inputs' elements at its position, after NumPy broadcasting.

    A subclass defines `compute`, on arrays of one rank and any shape: the engine may run it on pieces of a tensor.
    For gradients it defines `partials`, at the result's shape.
    """

    floats_only: ClassVar[bool] = False

    def compute(self, *inputs: Any, **_: Any) -> np.ndarray:
        raise NotImplementedError

    def partials(self, *arguments: Any, **_: Any) -> tuple[Value | None, ...]:
        """Given `(dy, *inputs, y)`, return each input's gradient before it is summed over broadcast axes."""
        return Op.grad(self)  # type: ignore[return-value]

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        check_same_dtype(*inputs)
        if self.floats_only:
            check_float(inputs[0])
        return inputs[0].dtype

    def infer(self, *inputs: TensorType) -> TensorType:
        dtype, shape = self.result_dtype(*inputs), broadcast_shape(*(x.shape for x in inputs))
        return TensorType(shape, dtype, next((x.meta_shape for x in inputs if x.meta_shape and x.shape == shape), ()))

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return self.compute(*aligned(inputs))

    def grad(self, dy: Value, *inputs_and_y: Value) -> Value | list[Value | None]:
        partials = self.partials(dy, *inputs_and_y)
        return [d and unbroadcast(d, x) for d, x in zip(partials, inputs_and_y)]


class Ufunc(Elementwise, abstract=True):
    """An elementwise op that is one NumPy or SciPy ufunc, and so can write into an input that has died."""

    ufunc: ClassVar[np.ufunc]
    overwrites: ClassVar[int | None] = 0

    def compute(self, *inputs: np.ndarray) -> np.ndarray:
        return self.ufunc(*inputs)

    def run_in_place(self, *inputs: np.ndarray) -> np.ndarray:
        return self.ufunc(*aligned(inputs), out=inputs[0], casting="unsafe")


class Predicate(Ufunc, abstract=True):
    differentiable = False

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        super().result_dtype(*inputs)
        return BOOL


def aligned(arrays: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    ndim = max([x.ndim for x in arrays])
    return [with_rank(x, ndim) for x in arrays]


class Neg(Ufunc):
    ufunc = np.negative
    exact = True

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (-dy,)


class Abs(Ufunc):
    ufunc = np.absolute
    exact = True

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy * Sign()(x),)


class Stepped(Ufunc, abstract=True):
    """Constant between jumps. Its gradient is zero rather than absent: it can be anchored, and weights decay."""

    exact = True

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (zeros_like(x),)


class Sign(Stepped):
    ufunc = np.sign


class Add(Ufunc):
    ufunc = np.add

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy, dy


class Sub(Ufunc):
    ufunc = np.subtract

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy, -dy


class Mul(Ufunc):
    ufunc = np.multiply

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy * b, dy * a


class Div(Elementwise):
    """Integers divide as in C, towards zero."""

    def compute(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy / b, -(dy * a) / (b * b)


class Pow(Elementwise):
    def compute(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        # NumPy has shortcuts for an exponent that is one number, and they round differently from the general loop.
        shape = np.broadcast_shapes(a.shape, b.shape)
        base, exponent = (np.broadcast_to(x, shape).flatten() for x in (a, b))
        if a.dtype.kind != "f":
            return np.power(base.astype(np.float64), exponent).reshape(shape)
        return np.power(base, exponent).reshape(shape)

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy * b * a ** (b - 1), dy * y * Log()(a)


class Sqrt(Ufunc):
    ufunc = np.sqrt
    floats_only = True

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy / (2 * y),)


class Exp(Ufunc):
    ufunc = np.exp
    floats_only = True

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy * y,)


class Log(Ufunc):
    ufunc = np.log
    floats_only = True

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy / x,)


class Maximum(Ufunc):
    """On a tie both inputs get the gradient, as in PopART."""

    ufunc: ClassVar[np.ufunc] = np.maximum
    exact = True

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return where(Equal()(a, y), dy, 0), where(Equal()(b, y), dy, 0)


class Minimum(Maximum):
    ufunc = np.minimum


class Equal(Predicate):
    ufunc = np.equal


class Greater(Predicate):
    ufunc = np.greater


class Less(Predicate):
    ufunc = np.less


class Where(Elementwise):
    exact = True

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        check(inputs[0].dtype == BOOL, f"The condition must be boolean, but it is {inputs[0].dtype.name}.")
        return super().result_dtype(*inputs[1:])

    def compute(self, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(condition, a, b)

    def partials(self, dy: Value, condition: Value, a: Value, b: Value, y: Value) -> tuple[None, Value, Value]:
        return None, where(condition, dy, 0), where(condition, 0, dy)


class Cast(Elementwise):
    """Floats become integers by truncation. Narrowing to float16 or float8 is the engine's rounding."""

    dtype: np.dtype

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        return self.dtype

    def compute(self, x: np.ndarray) -> np.ndarray:
        return x.astype(carrier(self.dtype), copy=False)

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value | None]:
        return (dy.astype(x.dtype) if is_float(x.dtype) else None,)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    """One of `a` and `b` may be a number."""
    like = a if isinstance(a, Value) else b
    assert isinstance(like, Value)
    return Where()(condition, like.lift(a), like.lift(b))
