"""Ops that treat each element on its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ipusim.ops import activation, arithmetic, elementwise, gelu, logic, trigonometry
from ipusim.ops.arithmetic import Ceil, Floor, Fmod, Remainder, Round, power
from ipusim.ops.elementwise import Abs, Equal, Exp, Log, Maximum, Minimum, Sqrt, Where, where, widened
from ipusim.ops.logic import Not
from ipusim.ops.shape import Detach
from ipusim.ops.special import Polygamma, Special
from ipusim.types import BOOL, INT32, is_float
from ipusim.value import Value
from poptorch._aten.registry import Call, as_value, converts
from poptorch._aten.slopes import is_zero, with_slopes


def _sign(x: Value) -> Value:
    return where(logic.IsNaN()(x), 0, elementwise.Sign()(x))


def _hypotenuse(a: Value, b: Value) -> Value:
    """In units of the longer side, the squares neither overflow nor vanish."""
    a, b = widened(a), widened(b)
    unit = Detach()(arithmetic.clip(Maximum()(Abs()(a), Abs()(b)), 1e-37, 1e37))
    return Sqrt()(power(a / unit, 2) + power(b / unit, 2)) * unit


_UNARY: dict[str, Callable[[Value], Value]] = {
    "abs": Abs(),
    "acos": trigonometry.Acos(),
    "acosh": trigonometry.Acosh(),
    "asin": trigonometry.Asin(),
    "asinh": trigonometry.Asinh(),
    "atan": trigonometry.Atan(),
    "atanh": trigonometry.Atanh(),
    "cos": trigonometry.Cos(),
    "cosh": trigonometry.Cosh(),
    "digamma": Polygamma(0),
    "erf": gelu.Erf(),
    "erfc": Special("erfc"),
    "erfinv": Special("erfinv"),
    "exp": Exp(),
    "exp2": lambda x: x.lift(2) ** x,
    "expm1": arithmetic.Expm1(),
    "hardsigmoid": lambda x: activation.hard_sigmoid(x, 1 / 6, 0.5),
    "hardswish": activation.hard_swish,
    "i0": Special("i0"),
    "lgamma": Special("gammaln"),
    "log": Log(),
    "log10": lambda x: Log()(widened(x)) / math.log(10),
    "log1p": arithmetic.Log1p(),
    "log2": arithmetic.Log2(),
    "log_sigmoid_forward": lambda x: -activation.Softplus()(-x),
    "mish": activation.mish,
    "neg": elementwise.Neg(),
    "reciprocal": arithmetic.Reciprocal(),
    "relu": lambda x: activation.Relu()(x) if is_float(x.dtype) else Maximum()(x, x.lift(0)),
    "rsqrt": lambda x: arithmetic.Reciprocal()(Sqrt()(widened(x))),
    "sgn": _sign,
    "sigmoid": activation.Sigmoid(),
    "sign": _sign,
    "silu": activation.Swish(),
    "sin": trigonometry.Sin(),
    "sinh": trigonometry.Sinh(),
    **{f"special_{name}": Special(name) for name in ("erfcx", "i0e", "i1", "i1e", "log_ndtr", "ndtri")},
    "sqrt": Sqrt(),
    "tan": trigonometry.Tan(),
    "tanh": activation.Tanh(),
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "atan2": trigonometry.Atan2(),
    "bitwise_left_shift": logic.ShiftLeft(),
    "bitwise_right_shift": logic.ShiftRight(),
    "__lshift__": logic.ShiftLeft(),
    "__rshift__": logic.ShiftRight(),
    "bitwise_and": logic.BitwiseAnd(),
    "bitwise_or": logic.BitwiseOr(),
    "bitwise_xor": logic.BitwiseXor(),
    "fmax": lambda a, b: where(logic.Or()(logic.GreaterOrEqual()(a, b), logic.IsNaN()(b)), a, b),
    "fmin": lambda a, b: where(logic.Or()(logic.LessOrEqual()(a, b), logic.IsNaN()(b)), a, b),
    "hypot": _hypotenuse,
    "mul": elementwise.Mul(),
}
_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "eq": Equal(),
    "ge": logic.GreaterOrEqual(),
    "gt": elementwise.Greater(),
    "le": logic.LessOrEqual(),
    "lt": elementwise.Less(),
    "ne": lambda a, b: Not()(Equal()(a, b)),
}
_LOGICAL = {"and": logic.And(), "or": logic.Or(), "xor": logic.Xor()}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "ceil": Ceil(),
    "floor": Floor(),
    "round": Round(),
    "trunc": lambda x: where(x < 0, Ceil()(x), Floor()(x)),
}


def _number(c: Call, x: Any) -> Value:
    """Return an operand in the result's type. Arithmetic on booleans is done in integers."""
    return c.cast(x).astype(INT32) if c.dtype == BOOL else c.cast(x)


@converts(" ".join(_UNARY))
def _unary(c: Call, x: Value) -> Value:
    return _UNARY[c.name](_number(c, x))


@converts(" ".join(_BINARY))
def _binary(c: Call, a: Any, b: Any) -> Value:
    if c.dtype == BOOL and (logical := _LOGICAL.get(c.name.removeprefix("bitwise_"))):
        return logical(c.cast(a), c.cast(b))
    return _BINARY[c.name](_number(c, a), _number(c, b))


@converts("maximum minimum")
def _extreme(c: Call, a: Any, b: Any) -> Value:
    """Equal operands get half of the gradient each."""
    a, b = _number(c, a), _number(c, b)
    y = (Maximum() if c.name == "maximum" else Minimum())(a, b)
    if not c.needs_gradient:
        return y
    share = where(Equal()(a, b), 0.5, Equal()(a, y).astype(y.dtype))
    return with_slopes(y, (a, share), (b, 1 - share))


@converts("polygamma")
def _polygamma(c: Call, order: int, x: Value) -> Value:
    return Polygamma(order)(c.cast(x))


@converts("sinc")
def _sinc(c: Call, x: Value) -> Value:
    angle = widened(c.cast(x)) * math.pi
    divisor = where(is_zero(angle), 1, angle)  # The side that is not chosen must have a finite gradient too.
    return where(is_zero(angle), 1, trigonometry.Sin()(divisor) / divisor)


@converts("xlogy special_xlog1py")
def _times_logarithm(c: Call, a: Any, b: Any) -> Value:
    """A factor of 0 gives 0, even where the logarithm is infinite or undefined."""
    a, b = widened(c.cast(a)), widened(c.cast(b))
    logarithm, pole = (Log(), 0) if c.name == "xlogy" else (arithmetic.Log1p(), -1)
    return a * logarithm(where(logic.And()(is_zero(a), logic.LessOrEqual()(b, b.lift(pole))), pole + 1, b))


@converts(" ".join(_COMPARISONS))
def _compare(c: Call, a: Any, b: Any) -> Value:
    dtype = c.operands_dtype if is_float(c.operands_dtype) else INT32
    return _COMPARISONS[c.name](as_value(a, dtype), as_value(b, dtype))


@converts("logical_and logical_or logical_xor")
def _logical(c: Call, a: Value, b: Value) -> Value:
    return _LOGICAL[c.name.removeprefix("logical_")](a.astype(BOOL), b.astype(BOOL))


@converts("logical_not bitwise_not")
def _not(c: Call, x: Value) -> Value:
    return Not()(x.astype(BOOL)) if c.dtype == BOOL else logic.BitwiseNot()(x)


@converts("isnan isinf")
def _classify(c: Call, x: Value) -> Value:
    if not is_float(x.dtype):
        return c.cast(False)
    return (logic.IsNaN() if c.name == "isnan" else logic.IsInf())(x)


@converts("signbit")
def _signbit(c: Call, x: Value) -> Value:
    return logic.Or()(x < 0, 1 / widened(x) < 0) if is_float(x.dtype) else x.astype(INT32) < 0


@converts(" ".join(_ROUNDINGS))
def _round(c: Call, x: Value, decimals: int = 0) -> Value:
    if not is_float(x.dtype):
        return x
    return Round()(widened(x) * 10.0**decimals) / 10.0**decimals if decimals else _ROUNDINGS[c.name](x)


@converts("add sub rsub")
def _add(c: Call, a: Any, b: Any, alpha: float = 1) -> Value:
    a, b = (_number(c, x) for x in ((b, a) if c.name == "rsub" else (a, b)))
    b = b if alpha == 1 else b * alpha
    return a + b if c.name == "add" else a - b


@converts("div")
def _divide(c: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    a, b = _number(c, a), _number(c, b)
    if rounding_mode == "floor":  # Taking the remainder off first keeps 1 // 0.1 at 9, as in Python.
        y = (widened(a) - Remainder()(widened(a), widened(b))) / widened(b)
        y = where(is_zero(b), widened(a / b), Round()(y)).astype(a.dtype) if is_float(a.dtype) else y
    else:
        y = _ROUNDINGS["trunc"](a / b) if rounding_mode and is_float(a.dtype) else a / b
    return with_slopes(y, (a, 0), (b, 0)) if rounding_mode and c.needs_gradient else y


@converts("fmod remainder")
def _remainder(c: Call, a: Any, b: Any) -> Value:
    """poprep's ops follow PopART, which gives the divisor no gradient."""
    is_learnt = c.needs_gradient and isinstance(b, Value)
    a, b = _number(c, a), _number(c, b)
    y = (Fmod() if c.name == "fmod" else Remainder())(a, b)
    return with_slopes(y, (a, 1), (b, Round()((y - a) / b))) if is_learnt else y


@converts("floor_divide")
def _floor_divide(c: Call, a: Any, b: Any) -> Value:
    return _divide(c, a, b, "floor")


@converts("pow")
def _power(c: Call, x: Any, exponent: Any) -> Value:
    return power(_number(c, x), exponent)


@converts("clamp clamp_min hardtanh")
def _clamp(c: Call, x: Value, low: Any = None, high: Any = None) -> Value:
    """As in PyTorch, an element on a bound gets the gradient of a clamp, but not that of a hardtanh."""
    if c.name == "hardtanh":
        return arithmetic.clip(x, -1 if low is None else low, 1 if high is None else high)
    x = _number(c, x)
    if c.needs_gradient and isinstance(low, Value) and isinstance(high, Value):  # Equal bounds give none to `low`.
        low = where(Equal()(c.cast(low), c.cast(high)), Detach()(low), low)
    for bound, beyond in ((low, elementwise.Less()), (high, elementwise.Greater())):
        if bound is not None:
            limit = _number(c, bound)
            is_limited = beyond(x, limit)
            x = Where()(
                logic.Or()(is_limited, logic.IsNaN()(limit)) if isinstance(bound, Value) else is_limited, limit, x
            )
    return x


@converts("clamp_max")
def _clamp_max(c: Call, x: Value, high: Any) -> Value:
    return _clamp(c, x, None, high)


@converts("where.self")
def _where(c: Call, condition: Value, a: Value, b: Value) -> Value:
    return Where()(condition.astype(BOOL), c.cast(a), c.cast(b))


@converts("masked_fill")
def _masked_fill(c: Call, x: Value, mask: Value, value: Any) -> Value:
    return Where()(mask.astype(BOOL), c.cast(value), x)


@converts("gelu")
def _gelu(c: Call, x: Value, approximate: str = "none") -> Value:
    return (gelu.Gelu() if approximate == "tanh" else gelu.GeluErf())(x)


@converts("leaky_relu")
def _leaky_relu(c: Call, x: Value, slope: float = 0.01) -> Value:
    return activation.LeakyRelu(float(slope))(x)


@converts("elu")
def _elu(c: Call, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return activation.Elu(float(alpha), float(scale), 1 / input_scale)(x)


@converts("celu")
def _celu(c: Call, x: Value, alpha: float = 1) -> Value:
    return activation.Elu(float(alpha), 1.0, float(alpha))(x)


@converts("softplus")
def _softplus(c: Call, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, activation.Softplus()(x * beta) / beta)


@converts("clone _to_copy _unsafe_view lift_fresh_copy alias_copy")
def _copy(c: Call, x: Value, *args: Any, **kwargs: Any) -> Value:
    return x


@converts("copy fill")
def _fill(c: Call, x: Value, source: Any, non_blocking: bool = False) -> Value:
    source = c.cast(source)
    return source.reshape(source.shape[max(source.rank - x.rank, 0) :])


@converts("zero")
def _zero(c: Call, x: Value) -> Value:
    return c.cast(0)
