"""The bases of all elementwise ops, and the basic ones in which gradients and optimizers are written."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import numpy as np

from ipusim.errors import popart_exception
from ipusim.op import Op
from ipusim.ops.shape import unbroadcast, with_rank
from ipusim.types import BOOL, FLOAT32, HALVES, TensorType, broadcast_shape, carrier, check, check_same_dtype, is_float
from ipusim.value import Value, zeros_like

_OPERANDS: dict[str, Callable[[np.dtype], bool]] = {
    "any": lambda dtype: True,
    "numeric": lambda dtype: is_float(dtype) or dtype.kind in "iu",
    "floating-point": is_float,
    "integer": lambda dtype: dtype.kind in "iu",
}


class Elementwise(Op, abstract=True):
    """Each result element depends only on the inputs' elements at its position, after NumPy broadcasting.

    A subclass defines `compute`, on arrays of one rank and any shape: the engine may run it on pieces of a tensor.
    For gradients it defines `partials`, at the result's shape.
    """

    operands: ClassVar[str] = "any"
    """The kind of dtype that the op is defined on: a key of `_OPERANDS`."""
    formula: ClassVar[Any] = None
    """A function of `kernels.lanes.Lanes` with the bits of `compute`, for a compiled chain. Booleans are 0 and 1."""

    def compute(self, *inputs: Any, **_: Any) -> np.ndarray:
        raise NotImplementedError

    def partials(self, *arguments: Any, **_: Any) -> tuple[Value | None, ...]:
        """Given `(dy, *inputs, y)`, return each input's gradient before it is summed over broadcast axes."""
        return Op.grad(self)  # type: ignore[return-value]

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        check_same_dtype(*inputs)
        dtype = inputs[0].dtype
        if not _OPERANDS[self.operands](dtype):
            raise popart_exception(f"Expected {self.operands} inputs, not {dtype.name}. Cast them first.")
        return dtype

    def infer(self, *inputs: TensorType) -> TensorType:
        dtype, shape = self.result_dtype(*inputs), broadcast_shape(*[x.shape for x in inputs])
        alike = [x for x in inputs if x.shape == shape]
        like = next((x for x in alike if x.meta_shape), alike[0]) if alike else TensorType(shape, dtype)
        return like if like.dtype == dtype else like.with_dtype(dtype)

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


@cache
def formula_of(op: Elementwise) -> Any:
    """Equal ops get one function, and so one kernel."""
    return op.formula


def aligned(arrays: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    ndim = max([x.ndim for x in arrays])
    return [with_rank(x, ndim) for x in arrays]


def multiply_into(scratch: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For kernels: the product, written over `scratch` unless broadcasting makes it larger."""
    return np.multiply(scratch, other, out=scratch if other.shape == scratch.shape else None)


def masked(x: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """For kernels: `x` where `keep` holds, and exactly 0 elsewhere, even if `x` is infinite."""
    # Multiplying the bits is several times faster than np.where, whose branches the CPU cannot predict.
    return (x.view(f"u{x.itemsize}") * keep).view(x.dtype)


class Neg(Ufunc):
    ufunc = np.negative
    formula = operator.neg
    operands = "numeric"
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
    operands = "numeric"


class Add(Ufunc):
    ufunc = np.add
    formula = operator.add

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy, dy


class Sub(Ufunc):
    ufunc = np.subtract
    formula = operator.sub
    operands = "numeric"

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy, -dy


class Mul(Ufunc):
    """As in PopART, a float16 tensor may be scaled by a single float32, and the result is float16."""

    ufunc = np.multiply
    formula = operator.mul

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        return (
            next(x.dtype for x in inputs if x.dtype in HALVES)
            if is_scaled_half(*inputs)
            else super().result_dtype(*inputs)
        )

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        def partial(x: Value, other: Value) -> Value:
            return dy * other if x.dtype == y.dtype else widened(dy) * widened(other)

        return partial(a, b), partial(b, a)


def is_scaled_half(a: TensorType, b: TensorType) -> bool:
    return any(x.dtype in HALVES and scale.dtype == FLOAT32 and scale.size == 1 for x, scale in ((a, b), (b, a)))


class Div(Elementwise):
    """Integers divide as in C, towards zero."""

    formula = operator.truediv
    operands = "numeric"

    def compute(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        da = dy / b
        return da, -(da * y)


class Pow(Elementwise):
    operands = "numeric"

    def compute(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        # Exported layer norms square through an exponent that is stored as a weight, so it is known only now.
        if (squares := np.count_nonzero(b == 2)) == b.size:
            return np.square(np.broadcast_to(a, np.broadcast_shapes(a.shape, b.shape)))
        # NumPy has shortcuts for an exponent that is one number, and they round differently from the general loop.
        a, b = (a, b) if a.shape == b.shape else np.broadcast_arrays(a, b)
        powers = np.power(a.flatten() if a.dtype.kind == "f" else a.astype(np.float64).ravel(), b.flatten())
        return np.where(b == 2, a * a, powers.reshape(a.shape)) if squares else powers.reshape(a.shape)

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        # The base does not matter in x ** 0, nor does a positive exponent in 0 ** x. The formulas give NaN there.
        base = where(Equal()(a, a.lift(0)), where(b < 0, a, 1), a)
        return where(Equal()(b, b.lift(0)), 0, dy * b * a ** (b - 1)), dy * y * Log()(base)


class Sqrt(Ufunc):
    ufunc = np.sqrt
    formula = staticmethod(lambda x: x.sqrt())
    operands = "floating-point"

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy / (2 * y),)


class Exp(Ufunc):
    ufunc = np.exp
    operands = "floating-point"

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy * y,)


class Log(Ufunc):
    ufunc = np.log
    operands = "floating-point"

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
    formula = staticmethod(lambda a, b: a.compared("==", b).choose(1, 0))


class Greater(Predicate):
    ufunc = np.greater
    formula = staticmethod(lambda a, b: a.compared(">", b).choose(1, 0))


class Less(Predicate):
    ufunc = np.less
    formula = staticmethod(lambda a, b: a.compared("<", b).choose(1, 0))


class Where(Elementwise):
    formula = staticmethod(lambda condition, a, b: condition.is_zero().choose(b, a))
    exact = True

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        check(inputs[0].dtype == BOOL, f"The condition must be boolean, but it is {inputs[0].dtype.name}.")
        return super().result_dtype(*inputs[1:])

    def compute(self, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(condition, a, b)

    def partials(self, dy: Value, condition: Value, a: Value, b: Value, y: Value) -> tuple[None, Value, Value]:
        return None, where(condition, dy, 0), where(condition, 0, dy)


class Masked(Elementwise):
    """`Where` with 0 as its last input, which is the common case, and much faster."""

    formula = staticmethod(lambda condition, x: condition.is_zero().choose(0, x))
    exact = True

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        return Where().result_dtype(*inputs)

    def compute(self, condition: np.ndarray, x: np.ndarray) -> np.ndarray:
        return masked(x, condition)

    def partials(self, dy: Value, condition: Value, x: Value, y: Value) -> tuple[None, Value]:
        return None, self(condition, dy)


class Cast(Elementwise):
    """Floats become integers by truncation. Narrowing to a narrower float is the engine's rounding."""

    dtype: np.dtype
    formula = staticmethod(lambda x: x)

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        return self.dtype

    def compute(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind == "f" and self.dtype.kind == "u":
            x = x.astype(np.int64)  # C leaves negative floats undefined here, and NumPy's loops disagree on them.
        return x.astype(carrier(self.dtype), copy=False)

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value | None]:
        return (dy.astype(x.dtype) if is_float(x.dtype) else None,)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    """One of `a` and `b` may be a number."""
    if isinstance(a, Value) and b == 0:
        return Masked()(condition, a)
    like = a if isinstance(a, Value) else b
    assert isinstance(like, Value)
    return Where()(condition, like.lift(a), like.lift(b))


def widened(x: Value) -> Value:
    """A 16-bit float as float32, so that a formula of several ops neither overflows nor rounds on the way."""
    return x.astype(FLOAT32) if x.dtype in HALVES else x
