"""A pretrained sentence encoder, downloaded from Hugging Face."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import popart

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_minilm.py"


def test_four_replicas_match_onnxruntime():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    rng, shape = np.random.default_rng(0), (4, 2, 16)
    inputs = {
        "input_ids": rng.integers(1000, 30000, shape),
        "attention_mask": (np.arange(16) < rng.integers(4, 17, (4, 2, 1))).astype(np.int64),
        "token_type_ids": rng.integers(0, 2, shape),
    }
    shapes, options = popart.InputShapeInfo(), popart.SessionOptions()
    for name in inputs:
        shapes.add(name, popart.TensorInfo("INT64", shape[1:]))
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, 4
    with popart.DeviceManager().acquireAvailableDevice(4) as device:
        flow = popart.DataFlow(1, ["last_hidden_state"])
        session = popart.InferenceSession(path, flow, device, inputShapeInfo=shapes, userOptions=options)
        session.prepareDevice()
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO(inputs, anchors))

    (expected,) = onnxruntime.InferenceSession(path).run(None, {k: v.reshape(8, 16) for k, v in inputs.items()})
    np.testing.assert_allclose(anchors["last_hidden_state"], expected.reshape(4, 2, 16, 384), rtol=0, atol=1e-4)


def test_fine_tuning_on_two_ranks_lowers_the_loss():
    command = ["mpirun", "-n", "2", sys.executable, EXAMPLE, "--steps", "6"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    losses = [float(text) for text in re.findall(r"loss (\d+\.\d+)", output)]
    assert len(losses) == 6
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.8 * losses[0]
