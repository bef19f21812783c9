"""How PopART's calls grow with the number of tensors: ten times as many should take about ten times as long."""

import gc
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import popart
from benchmarks.sizes import sized
from benchmarks.targets import report


def seconds(count, folder):
    """Train `count` weights, each with its own input, anchor, learning rate and clip group. Time each kind of call."""
    times = {}

    @contextmanager
    def timed(label):
        gc.collect()
        start = time.process_time()
        yield
        times[label] = time.process_time() - start

    builder, one = popart.Builder(), np.ones(2, np.float32)
    with timed("building"):
        inputs = [builder.addInputTensor("FLOAT", [2]) for _ in range(count)]
        weights = [builder.addInitializedInputTensor(one) for _ in range(count)]
        products = [builder.aiOnnx.mul(pair) for pair in zip(inputs, weights)]
        loss = builder.aiGraphcore.l1loss([builder.aiOnnx.concat(products, 0)], 1.0)
    with timed("Builder's queries, for each tensor"):
        for weight, product in zip(weights, products):
            builder.getTensorShape(product), builder.isInitializer(weight), builder.addOutputTensor(product)
    with timed("saveInitializersExternally"):
        builder.saveInitializersExternally(weights, Path(folder, "weights.bin"))
    with timed("insertSpecific, for each weight"):
        clipping = [popart.ClipNormSettings([weight], 1.0) for weight in weights]
        optimizer = popart.SGD({"defaultMomentum": (0.9, True)}, clipping)
        for weight in weights:
            optimizer.insertSpecific(weight, {"learningRate": (0.1, False)})
    with timed("a session, to the end of its first run"):
        flow, device = popart.DataFlow(1, products), popart.DeviceManager().acquireAvailableDevice()
        session = popart.TrainingSession(builder.getModelProto(), flow, loss, optimizer, device)
        session.prepareDevice()
        session.weightsFromHost()
        stepio = popart.PyStepIO(dict.fromkeys(inputs, one), session.initAnchorArrays())
        session.run(stepio)
    with timed("run"):
        session.run(stepio)
    with timed("updateOptimizerFromHost"):
        session.updateOptimizerFromHost(optimizer)
    with timed("getInfo, for each weight"):
        for weight in weights:
            session.getInfo(weight)
    with timed("readWeights and writeWeights, for each weight"):
        session.weightsToHost()
        for weight in weights:
            session.readWeights(io := popart.PyWeightsIO({weight: one.copy()}))
            session.writeWeights(io)
        session.weightsFromHost()
    with timed("modelToHost and resetHostWeights"):
        session.modelToHost(path := Path(folder, "model.onnx"))
        session.resetHostWeights(path)
    return times


def main():
    count, times = sized(1000, 3), []
    for size in (10, count, 10 * count):  # The first fills imports and caches.
        with tempfile.TemporaryDirectory() as folder:
            times.append(seconds(size, folder))
    for label, long in times[2].items():
        report(f"{label} ({long:.2f} s)", long / times[1][label], at_most=20)
