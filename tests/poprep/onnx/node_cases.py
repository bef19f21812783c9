"""Running one of the node tests that come with the onnx package through a session."""

import re

import numpy as np
import onnx

import popart

_NOT_CONSTANT = re.compile(r"Could not work out tensor data for ([^\s]+?)\.(?:\s|$)|\(([^\s]+)\) has no data")


def outcome(case):
    """Return "passed", "refused" or "wrong", and the reason."""
    ((inputs, expected), *_), graph = case.data_sets, case.model.graph
    if not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
        return "refused", "A sequence or an optional is an input or an output."
    feed = {value.name: _as_array(x) for value, x in zip(graph.input, inputs)}
    try:
        actual = _run(case.model, feed)
    except popart.popart_exception as error:
        return "refused", str(error)
    try:
        for value, wanted in zip(graph.output, expected, strict=True):
            _compare(actual[value.name], _as_array(wanted), case.rtol, case.atol)
    except AssertionError as error:
        return "wrong", str(error)
    return "passed", ""


def _run(original, feed):
    """Inputs are streamed, apart from those that turn out to decide a shape or an axis."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    flow = popart.DataFlow(1, [value.name for value in model.graph.output])
    while True:
        try:
            session = popart.InferenceSession(model.SerializeToString(), flow, popart.DeviceManager().createCpuDevice())
            break
        except popart.popart_exception as error:
            found = _NOT_CONSTANT.search(str(error))
            if not found or (name := found[1] or found[2]) not in feed:
                raise
            model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(feed, anchors))
    return anchors


def _as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x, order="C")


def _compare(actual, wanted, rtol, atol):
    narrowed = {"int64": "int32", "uint64": "uint32"}.get(wanted.dtype.name, wanted.dtype.name)
    assert (actual.dtype.name, actual.shape) == (narrowed, wanted.shape), f"{actual.dtype} {actual.shape}"
    if wanted.dtype.name == "bfloat16":  # As in ONNX's own runner.
        rtol = max(rtol, 2**-6)
    if wanted.dtype.kind in "iub":
        rtol = atol = 0
    np.testing.assert_allclose(actual.astype(np.float64), wanted.astype(np.float64), rtol, atol)
