"""Running a few PopXL ops on one variable."""

import numpy as np

import popxl
from popxl import ops

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def evaluate(function):
    """Run `function` on a variable that holds X. Return its results, and what the variable holds afterwards."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        t = popxl.variable(X)
        results = function(t)
        streams = []
        for y in results if isinstance(results, tuple | list) else [results]:
            streams.append(popxl.d2h_stream(y.shape, y.dtype))
            ops.host_store(streams[-1], y)
    with popxl.Session(ir, "ipu_model") as session:
        outputs = session.run()
    return [outputs[stream] for stream in streams], session.get_tensor_data(t)


def ints(values):
    return popxl.constant(values, popxl.int32)


def floats(values):
    return popxl.constant(values, popxl.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.astype(float), np.array(expected, float), 1e-5, 1e-7, strict=True)
