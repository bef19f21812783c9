"""Running a model of one node through a session."""

import numpy as np
import onnx
import pytest

import popart

GRAPHCORE = "ai.graphcore"


def values(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


def run_node(op_type, x, *constants, opset=17, outputs=1, domain="", **attributes):
    """`x` is streamed (None if the op has no such input), and the other inputs are initializers."""
    helper, results = onnx.helper, [f"y{i}" for i in range(outputs)]
    named = {f"c{i}": c for i, c in enumerate(constants)}
    feed = {} if x is None else {"x": x}
    inputs = [*feed, *(name if c is not None else "" for name, c in named.items())]
    graph = helper.make_graph(
        [helper.make_node(op_type, inputs, results, domain=domain, **attributes)],
        op_type,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for n, v in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [onnx.numpy_helper.from_array(np.asarray(c), name) for name, c in named.items() if c is not None],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid(GRAPHCORE, 1)])
    flow = popart.DataFlow(1, dict.fromkeys(results, popart.AnchorReturnType("All")))
    session = popart.InferenceSession(model.SerializeToString(), flow, popart.DeviceManager().createCpuDevice())
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(feed, anchors))
    return [anchors[name] for name in results]


def node(op_type, *inputs, expected=None, **attributes):
    return pytest.param(op_type, inputs, attributes, expected, id=op_type)


def assert_outputs(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        assert got.dtype == (np.int32 if wanted.dtype == np.int64 else wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
