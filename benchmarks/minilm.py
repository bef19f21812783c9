"""Inference of all-MiniLM-L6-v2, batch 8 and length 128, against onnxruntime."""

import statistics
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import popart
from benchmarks.sizes import sized
from benchmarks.targets import report

SHAPE, OUTPUT = sized((8, 128), (1, 8)), "last_hidden_state"


def prepare():
    """Return two functions that give the output: poprep's and onnxruntime's."""
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    inputs = {
        "input_ids": np.random.default_rng(0).integers(1000, 30000, SHAPE),
        "attention_mask": np.ones(SHAPE, np.int64),
        "token_type_ids": np.zeros(SHAPE, np.int64),
    }
    shapes = popart.InputShapeInfo()
    for name in inputs:
        shapes.add(name, popart.TensorInfo("INT32", list(SHAPE)))
    session = popart.InferenceSession(
        path, popart.DataFlow(1, [OUTPUT]), popart.DeviceManager().createCpuDevice(), shapes
    )
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    io = popart.PyStepIO({name: array.astype(np.int32) for name, array in inputs.items()}, anchors)
    peer = onnxruntime.InferenceSession(path)

    def ours():
        session.run(io)
        return anchors[OUTPUT]

    return ours, lambda: peer.run([OUTPUT], inputs)[0]


def timed(function):
    time.sleep(0.2)  # onnxruntime's threads spin for a while after a run.
    function()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main():
    ours, theirs = prepare()
    np.testing.assert_allclose(ours(), theirs(), atol=1e-4)
    own_time, peer_time = map(statistics.median, zip(*((timed(ours), timed(theirs)) for _ in range(sized(7, 1)))))
    report(f"poprep ({own_time * 1e3:.0f} ms) against onnxruntime", own_time / peer_time, at_most=2)
