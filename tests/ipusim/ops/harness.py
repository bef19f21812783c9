"""One row tests an op: its value against an oracle, its gradient against finite differences, and its bits.

Each `cases_*.py` beside this file lists rows in `CASES`; `test_ops.py` runs them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

from ipusim.op import Op, as_tuple


@dataclass(frozen=True)
class In:
    """An input, drawn uniformly from [low, high), or by `draw(rng)` for one replica. A bare shape means `In(shape)`."""

    shape: tuple[int, ...]
    low: float = -2
    high: float = 2
    dtype: type = np.float32
    draw: Callable | None = None
    differentiable: bool = True

    def rows(self, count, rng):
        if self.draw:
            return np.stack([np.asarray(self.draw(rng), self.dtype).reshape(self.shape) for _ in range(count)])
        if np.dtype(self.dtype).kind in "iub":
            low, high = (0, 2) if np.dtype(self.dtype).kind == "b" else (self.low, self.high)
            return rng.integers(low, high, (count, *self.shape)).astype(self.dtype)
        return rng.uniform(self.low, self.high, (count, *self.shape)).astype(self.dtype)


SEED = In((2,), 0, 2**32, np.uint32)


@dataclass(frozen=True)
class Case:
    """`function` is an op, or a function of Values. `oracle` takes and returns one replica's arrays.

    Gradients are checked in float64, so kernels keep their inputs' precision. `oracle=None` is for random ops, whose
    distributions have tests of their own.
    """

    function: Callable
    oracle: Callable | None
    inputs: Sequence[In | tuple[int, ...]]
    name: str = ""
    gradient: bool = True
    tolerance: float = 1e-5

    @property
    def specs(self):
        return [spec if isinstance(spec, In) else In(spec) for spec in self.inputs]

    def apply(self, *values):
        return self.function.apply(*values) if isinstance(self.function, Op) else as_tuple(self.function(*values))

    def __str__(self):
        return self.name or (self.function.name if isinstance(self.function, Op) else self.function.__name__)


def onnxruntime_op(op_type, *constants, opset=17, outputs=1, **attributes):
    """An oracle that runs one ONNX node. `constants` follow the case's inputs; None leaves an input out."""

    def oracle(*arrays):
        given = [*arrays, *constants]
        names = [f"x{i}" if x is not None else "" for i, x in enumerate(given)]
        feed = {name: np.asarray(x) for name, x in zip(names, given) if name}
        helper, results = onnx.helper, [f"y{i}" for i in range(outputs)]
        graph = helper.make_graph(
            [helper.make_node(op_type, names, results, **attributes)],
            op_type,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in feed.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in results],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)

    return oracle
