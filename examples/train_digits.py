"""Data-parallel training of an MLP on scikit-learn's digits, with Adam's state sharded over the replicas.

python examples/train_digits.py                                      # one process
mpirun -n 2 python examples/train_digits.py                          # the same bits on 2 ranks
poprun --num-instances 2 --num-replicas 8 python examples/train_digits.py
"""

import argparse
import hashlib

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import popart
import popdist
import popdist.popart
import poprep

MICRO_BATCH = 8


def build_model(weights, batch):
    builder = popart.Builder()
    images = builder.addInputTensor(popart.TensorInfo("FLOAT", [batch, 64]), "images")
    labels = builder.addInputTensor(popart.TensorInfo("INT32", [batch]), "labels")
    w1, b1, w2, b2 = (builder.addInitializedInputTensor(value, name) for name, value in weights.items())
    hidden = builder.aiOnnx.relu([builder.aiOnnx.gemm([images, w1, b1])])
    (hidden,) = builder.aiOnnx.dropout([hidden], num_outputs=1, ratio=0.1)
    probabilities = builder.aiOnnx.softmax([builder.aiOnnx.gemm([hidden, w2, b2])])
    loss = builder.aiGraphcore.nllloss([probabilities, labels])
    return builder.getModelProto(), probabilities, loss


def train(weights, images, labels, replicas, epochs, rng):
    """Update `weights` in place."""
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, replicas
    own = slice(0, replicas)
    if popdist.isPopdistEnvSet():  # Under poprun, each instance feeds only its own replicas.
        popdist.popart.configureSessionOptions(options)
        own = slice(popdist.getReplicaIndexOffset(), popdist.getReplicaIndexOffset() + popdist.getNumLocalReplicas())
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    state = options.optimizerStateTensorLocationSettings
    state.location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    state.minElementsForReplicatedTensorSharding = 1

    model, _, loss = build_model(weights, MICRO_BATCH)
    batches = len(images) // (replicas * MICRO_BATCH)
    ipus = 1 << (options.replicatedGraphCount - 1).bit_length()  # Devices come in powers of two.
    session = popart.TrainingSession(
        fnModel=model,
        dataFlow=popart.DataFlow(batches, [loss]),
        loss=loss,
        optimizer=popart.Adam({"defaultLearningRate": (0.005, True)}),
        deviceInfo=popart.DeviceManager().acquireAvailableDevice(ipus),
        userOptions=options,
    )
    session.prepareDevice()
    session.setRandomSeed(0)
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    for _ in (progress := trange(epochs, unit="epoch", disable=poprep.rank() != 0)):
        order = rng.permutation(len(images))[: batches * replicas * MICRO_BATCH].reshape(batches, replicas, -1)[:, own]
        order = np.ascontiguousarray(order)
        session.run(popart.PyStepIO({"images": images[order], "labels": labels[order]}, anchors))
        progress.set_postfix(loss=f"{anchors[loss].mean():.4f}", refresh=False)
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(weights))


def accuracy(weights, images, labels):
    model, probabilities, _ = build_model(weights, len(images))
    device = popart.DeviceManager().acquireAvailableDevice(1)
    session = popart.InferenceSession(model, popart.DataFlow(1, [probabilities]), device)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"images": images, "labels": labels}, anchors))
    return (anchors[probabilities].argmax(axis=1) == labels).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicas", type=int, default=8, help="default 8; under poprun, its --num-replicas")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()
    replicas = popdist.getNumTotalReplicas() if popdist.isPopdistEnvSet() else args.replicas

    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        (images / 16).astype(np.float32), labels.astype(np.int32), test_size=0.2, random_state=0
    )
    if not 1 <= replicas <= len(train_images) // MICRO_BATCH:
        parser.error(f"the training set can feed 1 to {len(train_images) // MICRO_BATCH} replicas, not {replicas}")
    rng = np.random.default_rng(0)  # The same on every rank, so they all start from the same weights.
    weights = {
        "w1": rng.normal(0, (2 / 64) ** 0.5, (64, 128)).astype(np.float32),
        "b1": np.zeros(128, np.float32),
        "w2": rng.normal(0, (2 / 128) ** 0.5, (128, 10)).astype(np.float32),
        "b2": np.zeros(10, np.float32),
    }
    train(weights, train_images, train_labels, replicas, args.epochs, rng)
    if poprep.rank() == 0:
        print("weights digest:", hashlib.sha256(b"".join(w.tobytes() for w in weights.values())).hexdigest()[:16])
        print(f"test accuracy: {accuracy(weights, test_images, test_labels):.2%}")


if __name__ == "__main__":
    main()
