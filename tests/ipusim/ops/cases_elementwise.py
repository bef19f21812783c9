import numpy as np

from ipusim.ops import arithmetic as a
from ipusim.ops import elementwise as e
from ipusim.ops import logic as b
from ipusim.ops import trigonometry as t
from ipusim.ops.float8 import scale_from_float8, scale_to_float8
from ipusim.types import FLOAT8_143
from tests.ipusim.ops.harness import Case, In, onnxruntime_op

PAIR = [(4, 1), (3,)]  # Both sides broadcast.
POSITIVE = In((3, 5), 0.5, 3)
SMALL_INTEGERS = In((3, 5), -3, 4, np.int32)
DIVISOR = In((5,), -0.9, -0.3, differentiable=False)
SPECIAL = In((9,), draw=lambda rng: rng.choice([0, 1, np.nan, np.inf, -np.inf], 9))
FLAGS = In((3, 5), dtype=bool)
BITS = In((9,), 0, 9, np.uint32)

CASES = [
    Case(e.Add(), np.add, PAIR),
    Case(e.Sub(), np.subtract, PAIR),
    Case(e.Mul(), np.multiply, PAIR),
    Case(e.Div(), np.divide, [(5,), POSITIVE]),
    Case(e.Div(), onnxruntime_op("Div"), [In((9,), -9, 9, np.int32), In((9,), 1, 4, np.int32)], "integer Div"),
    Case(e.Pow(), np.power, [POSITIVE, ()]),
    Case(e.Pow(), np.power, [POSITIVE, In((), draw=lambda rng: rng.choice([2, 2.5]))], "Pow, sometimes by 2"),
    Case(e.Neg(), np.negative, [(3,)]),
    Case(e.Abs(), np.abs, [(3, 5)]),
    Case(e.Sign(), np.sign, [(3, 5)]),
    Case(e.Sqrt(), np.sqrt, [POSITIVE]),
    Case(e.Exp(), np.exp, [(3, 5)]),
    Case(e.Log(), np.log, [POSITIVE]),
    Case(e.Maximum(), np.maximum, PAIR),
    Case(e.Minimum(), np.minimum, PAIR),
    Case(e.Equal(), np.equal, [SMALL_INTEGERS, SMALL_INTEGERS]),
    Case(e.Greater(), np.greater, PAIR),
    Case(e.Less(), np.less, PAIR),
    Case(e.Where(), np.where, [In((4, 3), dtype=bool), *PAIR]),
    Case(e.Cast(np.dtype(np.int32)), lambda x: np.trunc(x).astype(int), [(7,)], gradient=False),
    Case(e.Masked(), lambda keep, x: np.where(keep, x, 0), [In((4, 3), dtype=bool), (3,)]),
    Case(e.Cast(np.dtype(np.uint32)), lambda x: x.astype(int) % 2**32, [In((37,), -9, 9)], "unsigned", gradient=False),
    Case(a.Square(), lambda x: x * x, [(3, 5)]),
    Case(a.Decay(), np.multiply, PAIR),
    Case(a.Decay(), lambda x, _: np.zeros_like(x), [SPECIAL, In((), draw=lambda _: 0)], "cleared", gradient=False),
    Case(a.Reciprocal(), lambda x: 1 / x, [POSITIVE]),
    *(Case(a.ConstantPower(n), lambda x, n=n: x ** float(n), [(3, 5)], f"x ** {n}") for n in (0, 2, 3, 4)),
    Case(a.ConstantPower(-0.7), lambda x: np.exp(-0.7 * np.log(x)), [POSITIVE]),
    Case(lambda x: a.power(x, 3), lambda x: x * x * x, [SMALL_INTEGERS], "integer power"),
    Case(a.power, lambda x, n: x**n, [POSITIVE, SMALL_INTEGERS], "integer exponent"),
    Case(a.Expm1(), lambda x: np.exp(x) - 1, [(3, 5)]),
    Case(a.Log1p(), lambda x: np.log(1 + x), [POSITIVE]),
    Case(a.Log2(), lambda x: np.log(x) / np.log(2), [POSITIVE]),
    Case(a.Fmod(), onnxruntime_op("Mod", fmod=1), [(3, 5), DIVISOR]),
    Case(a.Remainder(), lambda x, y: x - y * np.floor(x / y), [(3, 5), DIVISOR]),
    Case(a.Remainder(), onnxruntime_op("Mod"), [SMALL_INTEGERS, In((5,), -3, 0, np.int32)], "integer Remainder"),
    *(Case(op, onnxruntime_op(op.name), [(3, 5)]) for op in (a.Ceil(), a.Floor(), a.Round())),
    Case(a.Clip(-1, 0.5), lambda x: np.clip(x, -1, 0.5), [(3, 5)]),
    Case(lambda x: a.clip(x, high=1), lambda x: np.minimum(x, 1), [SMALL_INTEGERS], "integer clip"),
    Case(a.scaled_add, lambda x, y, p, q: p * x + q * y, [*PAIR, (), (1,)]),
    Case(lambda x: a.scale(x, 2.5), lambda x: np.trunc(2.5 * x).astype(int), [SMALL_INTEGERS], "integer scale"),
    *(
        Case(op, onnxruntime_op(op.name), [(3, 5)])
        for op in (t.Sin(), t.Cos(), t.Atan(), t.Sinh(), t.Cosh(), t.Asinh())
    ),
    *(Case(op, onnxruntime_op(op.name), [In((37,), -0.9, 0.9)]) for op in (t.Tan(), t.Asin(), t.Acos(), t.Atanh())),
    Case(t.Acosh(), onnxruntime_op("Acosh"), [In((37,), 1.1, 4)]),
    Case(t.Atan2(), lambda y, x: np.angle(x + 1j * y), PAIR),
    Case(t.Atan2(), lambda y, x: np.angle(x + 1j * y), [(), ()], "scalar Atan2"),
    *(Case(op, onnxruntime_op(op.name), [SMALL_INTEGERS] * 2) for op in (b.GreaterOrEqual(), b.LessOrEqual())),
    *(Case(op, onnxruntime_op(op.name), [SPECIAL], gradient=False) for op in (b.IsNaN(), b.IsInf())),
    Case(b.IsFinite(), lambda x: np.abs(x) < np.inf, [SPECIAL], gradient=False),
    *(Case(op, onnxruntime_op(op.name), [FLAGS, FLAGS]) for op in (b.And(), b.Or(), b.Xor())),
    Case(b.Not(), onnxruntime_op("Not"), [FLAGS]),
    *(
        Case(op, onnxruntime_op(op.name, opset=18), [SMALL_INTEGERS] * 2)
        for op in (b.BitwiseAnd(), b.BitwiseOr(), b.BitwiseXor())
    ),
    Case(b.BitwiseNot(), lambda x: -1 - x, [SMALL_INTEGERS]),
    Case(b.ShiftLeft(), onnxruntime_op("BitShift", direction="LEFT"), [BITS, BITS]),
    Case(b.ShiftRight(), onnxruntime_op("BitShift", direction="RIGHT"), [BITS, BITS]),
    Case(
        lambda x, s: scale_from_float8(scale_to_float8(x, s, FLOAT8_143), -s, x.dtype),
        lambda x, s: (x * 2.0**s).astype(FLOAT8_143).astype(float) / 2.0**s,
        [(3, 5), In((), -3, 4, np.int32)],
        "float8 round trip",
        gradient=False,
    ),
]
