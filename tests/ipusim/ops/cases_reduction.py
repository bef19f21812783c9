import numpy as np

from ipusim.ops import reduction as r
from tests.ipusim.ops.harness import Case, In, onnxruntime_op

X = In((3, 4, 5), 0.5, 1.5)
TIED = In((4, 9), 0, 3, np.int32)
WITH_ZERO = In((3, 4), draw=lambda rng: rng.uniform(1, 2, (3, 4)) * (1 - np.eye(3, 4)))
SIGNED = [r.ReduceMean, r.ReduceMax, r.ReduceMin, r.ReduceL1, r.ReduceL2, r.ReduceSumSquare, r.ReduceLogSumExp]


def reduced(op, axes, spec):
    oracle = onnxruntime_op(op.__name__, axes=axes, keepdims=0)
    return Case(op(axes), oracle, [spec], f"{op.__name__} over {axes} of {np.dtype(spec.dtype)}")


def lower_median(x):
    lines = x.transpose(1, 0, 2).reshape(3, 8)
    values = np.sort(lines)[:, 3]
    return values, (lines == values[:, None]).argmax(1)


CASES = [
    *(reduced(op, axes, In((3, 4, 5))) for op in SIGNED for axes in [(1,), (0, 2)]),
    *(reduced(op, (0, 2), X) for op in (r.ReduceProd, r.ReduceLogSum)),
    *(reduced(op, (1,), TIED) for op in (r.ReduceMax, r.ReduceMin, r.ReduceMean)),
    reduced(r.ReduceProd, (1,), WITH_ZERO),
    Case(r.ReduceMean((0,)), np.mean, [(9001,)], "long ReduceMean"),
    *(
        Case(op(1, last), onnxruntime_op(op.__name__, axis=1, keepdims=0, select_last_index=last), [TIED])
        for op in (r.ArgMax, r.ArgMin)
        for last in (False, True)
    ),
    Case(lambda x: r.median(x, (0, 2)), lower_median, [(2, 3, 4)], "median"),
    *(
        Case(r.CumSum(1, *flags), onnxruntime_op("CumSum", 1, exclusive=flags[0], reverse=flags[1]), [X])
        for flags in [(False, False), (False, True), (True, False), (True, True)]
    ),
    Case(r.Histogram((1, 2)), lambda x: np.bincount(x.ravel(), minlength=3), [TIED]),
    Case(
        r.Histogram((0.5, 1.0), absolute=True),
        lambda x: np.histogram(np.abs(x), [0, 0.5, 1, 2])[0],
        [(5, 7)],
        "Histogram of magnitudes",
        gradient=False,
    ),
]
