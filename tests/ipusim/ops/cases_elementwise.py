import numpy as np

from ipusim.ops import elementwise as e
from ipusim.ops.activation import Relu, Softmax
from tests.ipusim.ops.harness import Case, In, onnxruntime_op

PAIR = [(4, 1), (3,)]  # Both sides broadcast.
POSITIVE = In((3, 5), 0.5, 3)
SMALL_INTEGERS = In((3, 5), -3, 4, np.int32)

CASES = [
    Case(e.Add(), np.add, PAIR),
    Case(e.Sub(), np.subtract, PAIR),
    Case(e.Mul(), np.multiply, PAIR),
    Case(e.Div(), np.divide, [(5,), POSITIVE]),
    Case(e.Div(), onnxruntime_op("Div"), [In((9,), -9, 9, np.int32), In((9,), 1, 4, np.int32)], "integer Div"),
    Case(e.Pow(), np.power, [POSITIVE, ()]),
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
    Case(Relu(), onnxruntime_op("Relu"), [(3, 5)]),
    Case(Softmax(axis=0), onnxruntime_op("Softmax", axis=0), [(3, 5)]),
]
