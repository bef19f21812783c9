"""poprep, through PopART."""

import numpy as np

import popart
from benchmarks.workloads import ADAM


class Layers:
    def __init__(self, builder, dtype):
        self.builder, self.onnx, self.graphcore, self.dtype = builder, builder.aiOnnx, builder.aiGraphcore, dtype

    def add(self, a, b):
        return self.onnx.add([a, b])

    def relu(self, x):
        return self.onnx.relu([x])

    def gelu(self, x):
        return self.graphcore.gelu([x])

    def mean(self, x, axes):
        return self.onnx.reducemean([x], axes=list(axes), keepdims=0)

    def linear(self, x, w, b):
        return self.add(self.onnx.matmul([x, w]), b)

    def layer_norm(self, x, gain, bias):
        shape = self.builder.getTensorShape(x)
        rows = self.graphcore.reshape(x, [int(np.prod(shape[:-1])), shape[-1]])
        return self.graphcore.reshape(self.graphcore.groupnormalization([rows, gain, bias], 1)[0], shape)

    def attention(self, q, k, v, heads):
        batch, length, width = shape = self.builder.getTensorShape(q)
        q, k, v = (
            self.onnx.transpose([self.graphcore.reshape(x, [batch, length, heads, width // heads])], permutation)
            for x, permutation in ((q, [0, 2, 1, 3]), (k, [0, 2, 3, 1]), (v, [0, 2, 1, 3]))
        )
        scores = self.graphcore.scale([self.onnx.matmul([q, k])], (width // heads) ** -0.5)
        mixed = self.onnx.matmul([self.onnx.softmax([scores], axis=3), v])
        return self.graphcore.reshape(self.onnx.transpose([mixed], [0, 2, 1, 3]), shape)

    def conv(self, x, w, stride):
        return self.onnx.conv([x, w], pads=[1] * 4, strides=[stride] * 2)

    def global_mean(self, x):
        return self.mean(x, (2, 3))


def prepare(workload, dtype="float32", accumulation=1, sharded=False, streamed_rate=False):
    """With accumulation, each micro-batch repeats the same samples, so the losses stay comparable."""
    x, labels = (np.repeat(array[None], accumulation, 0) for array in workload.batch())
    builder = popart.Builder(opsets={"ai.onnx": 11, "ai.graphcore": 1})
    inputs = {builder.addInputTensor(popart.TensorInfo(array[0, 0])): array for array in (x.astype(dtype), labels)}
    x_id, labels_id = inputs
    weights = {name: builder.addInitializedInputTensor(w.astype(dtype), name) for name, w in workload.weights().items()}
    logits = workload.forward(Layers(builder, dtype), weights, x_id)
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([logits]), labels_id])

    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = workload.replicas > 1, workload.replicas
    options.enableGradientAccumulation, options.accumulationFactor = accumulation > 1, accumulation
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    if sharded:
        for settings in (options.weightTensorLocationSettings, options.optimizerStateTensorLocationSettings):
            settings.location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    values = {"defaultLearningRate": (workload.learning_rate, not streamed_rate)}
    if workload.optimizer == "adam":
        optimizer = popart.Adam(values | {f"default{key.title()}": (value, True) for key, value in ADAM.items()})
    else:
        optimizer = popart.SGD(values)
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": workload.replicas})
    flow = popart.DataFlow(1, [loss])
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, optimizer, device, userOptions=options)
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()

    def step():
        if streamed_rate:
            session.updateOptimizerFromHost(optimizer)
        session.run(popart.PyStepIO(inputs, anchors))
        return float(anchors[loss].mean(dtype=np.float32))

    return step
