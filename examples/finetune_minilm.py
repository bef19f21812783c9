"""Fine-tune a pretrained sentence encoder, exported from PyTorch, to tell bug reports from feature requests.

pip install -e ".[models]"
python examples/finetune_minilm.py                 # downloads Xenova/all-MiniLM-L6-v2 (90 MB) once
mpirun -n 2 python examples/finetune_minilm.py     # the same losses on 2 ranks
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

import popart
import poprep

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LENGTH, WIDTH = 16, 384
BUGS = [
    "The app crashes when I open the settings page.",
    "Saving a file twice corrupts it.",
    "My password is rejected although it is correct.",
    "The search box freezes after a few letters.",
    "Exported dates are off by one day.",
    "Since the update, no sound plays at all.",
    "The upload stops halfway with an error.",
    "Printing cuts off the last column.",
]
REQUESTS = [
    "Please add a dark theme.",
    "It would be nice to sort the list by size.",
    "Could you support signing in with a passkey?",
    "I would love a shortcut for archiving.",
    "Let us export the report as a spreadsheet.",
    "An offline mode would help on the train.",
    "Can we have folders inside folders?",
    "Consider translating the menus into Welsh.",
]


def build_classifier(path):
    """Continue the exported model with a linear layer on its first token, and a loss."""
    builder = popart.Builder(path)
    ops = builder.aiOnnx
    first = ops.gather(["last_hidden_state", ops.constant(np.array(0))], axis=1)
    head = builder.addInitializedInputTensor(np.zeros((WIDTH, 2), np.float32), "head")
    labels = builder.addInputTensor("INT32", [-1], "labels")
    loss = builder.aiGraphcore.nllloss([ops.softmax([ops.matmul([first, head])]), labels])
    return builder.getModelProto(), head, loss


def encode(sentences):
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    tokens = tokenizer(sentences, padding="max_length", truncation=True, max_length=LENGTH, return_token_type_ids=True)
    return {name: np.array(values, np.int32) for name, values in tokens.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicas", type=int, default=4, choices=[1, 2, 4, 8, 16])
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()

    inputs = encode(BUGS + REQUESTS) | {"labels": np.repeat(np.int32([0, 1]), [len(BUGS), len(REQUESTS)])}
    inputs = {name: x.reshape(args.replicas, -1, *x.shape[1:]) for name, x in inputs.items()}
    shapes = popart.InputShapeInfo()  # The export leaves the batch size and the length open.
    for name, x in inputs.items():
        shapes.add(name, popart.TensorInfo(x[0]))

    model, head, loss = build_classifier(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    optimizer = popart.Adam({"defaultLearningRate": (2e-5, True)})
    optimizer.insertSpecific(head, {"learningRate": (5e-3, True)})
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = args.replicas > 1, args.replicas
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    session = popart.TrainingSession(
        fnModel=model,
        dataFlow=popart.DataFlow(1, [loss]),
        loss=loss,
        optimizer=optimizer,
        deviceInfo=popart.DeviceManager().acquireAvailableDevice(args.replicas),
        inputShapeInfo=shapes,
        userOptions=options,
    )
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    for step in range(args.steps):
        session.run(popart.PyStepIO(inputs, anchors))
        if poprep.rank() == 0:
            print(f"step {step + 1}: loss {anchors[loss].mean():.6f}", flush=True)


if __name__ == "__main__":
    main()
