import numpy as np

from ipusim.ops import activation as a
from ipusim.ops.gelu import Erf, Gelu, GeluErf
from ipusim.ops.softmax import LogSoftmax, Softmax
from tests.ipusim.ops.harness import Case, In, onnxruntime_op

X = In((3, 37), -5, 5)

CASES = [
    *(
        Case(op, onnxruntime_op(op.name), [X])
        for op in (a.Relu(), a.Tanh(), a.Sigmoid(), a.Softplus(), a.Softsign(), Erf())
    ),
    Case(Gelu(), onnxruntime_op("Gelu", opset=20, approximate="tanh"), [X]),
    Case(GeluErf(), onnxruntime_op("Gelu", opset=20), [X]),
    Case(a.Swish(), lambda x: x * (1 + np.tanh(x / 2)) / 2, [X]),
    Case(a.LeakyRelu(1.5), onnxruntime_op("LeakyRelu", alpha=1.5), [X]),
    Case(a.Elu(2.0, gain=3.0), onnxruntime_op("Selu", alpha=2.0, gamma=3.0), [X], "Selu"),
    Case(a.Elu(2.0, width=2.0), onnxruntime_op("Celu", alpha=2.0), [X], "Celu"),
    Case(a.prelu, onnxruntime_op("PRelu"), [X, (3, 1)]),
    Case(lambda x: a.thresholded_relu(x, 0.5), onnxruntime_op("ThresholdedRelu", alpha=0.5), [X], "thresholded_relu"),
    Case(lambda x: a.shrink(x, 1, 0.25), onnxruntime_op("Shrink", lambd=1.0, bias=0.25), [X], "shrink"),
    Case(a.hard_swish, onnxruntime_op("HardSwish"), [X]),
    Case(a.mish, onnxruntime_op("Mish", opset=18), [X]),
    *(
        Case(op(axis), onnxruntime_op(op.__name__, axis=axis), [shape], f"{op.__name__} along {axis} of {shape}")
        for op in (Softmax, LogSoftmax)
        for axis, shape in [(0, (3, 5)), (1, (3, 5)), (1, (2, 37))]
    ),
]
