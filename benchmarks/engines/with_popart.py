"""poprep, through PopART."""

import itertools
from contextlib import ExitStack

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

    def gather(self, table, tokens):
        return self.onnx.gather([table, tokens])

    def scores(self, x, table):
        rows = self.graphcore.reshape(x, [-1, self.builder.getTensorShape(x)[-1]])
        return self.onnx.matmul([rows, self.onnx.transpose([table])])

    def conv(self, x, w, stride):
        return self.onnx.conv([x, w], pads=[1] * 4, strides=[stride] * 2)

    def global_mean(self, x):
        return self.mean(x, (2, 3))


def prepare(
    workload,
    dtype="float32",
    sharded=False,
    streamed_rate=False,
    callbacks=False,
    running_mean=False,
    stochastic=False,
    stages=1,
    group=None,
    cast=False,
    ipu_model=False,
):
    """`sharded` shards the weights, `stages` pipelines the layers, and each `group` of replicas has its own weights.

    With `cast`, the weights are kept in float32, and cast to `dtype` where they are used.
    An `ipu_model` device has no memory limit, and no stochastic rounding.
    """
    x, labels = workload.batches()
    builder = popart.Builder(opsets={"ai.onnx": 11, "ai.graphcore": 1})
    host = x if workload.vocabulary else x.astype(dtype), labels
    inputs = {builder.addInputTensor(popart.TensorInfo(array[0, 0])): array for array in host}
    x_id, labels_id = inputs
    weights = {}
    for name, w in workload.weights().items():
        w = w if cast else w.astype(dtype)
        if name in workload.frozen:
            weights[name] = builder.aiOnnx.constant(w)
        elif group:
            settings = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Consecutive, group))
            copies = np.repeat(w[None], workload.replicas // group, 0)
            weights[name] = builder.addInitializedInputTensor(copies, settings, name)
        else:
            weights[name] = builder.addInitializedInputTensor(w, name)
        if cast:
            weights[name] = builder.aiOnnx.cast([weights[name]], dtype.upper())
    with ExitStack() as scopes:
        layers = Layers(builder, dtype) if stages == 1 else PipelinedLayers(builder, dtype, scopes, stages)
        logits = workload.forward(layers, weights, x_id)
        loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([logits]), labels_id])

    options = _options(workload, sharded, running_mean, stochastic, stages)
    manager, ipus = popart.DeviceManager(), 1 << (workload.replicas * stages - 1).bit_length()
    device = manager.createIpuModelDevice({"numIPUs": ipus}) if ipu_model else manager.acquireAvailableDevice(ipus)
    model, flow = builder.getModelProto(), popart.DataFlow(1, [loss])
    if workload.optimizer:
        optimizer = _optimizer(workload, streamed_rate)
        session = popart.TrainingSession(model, flow, loss, optimizer, device, userOptions=options)
    else:
        session = popart.InferenceSession(model, flow, device, userOptions=options)
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    io = _callback_io(inputs, anchors[loss]) if callbacks else popart.PyStepIO(inputs, anchors)

    def step():
        if streamed_rate:
            session.updateOptimizerFromHost(optimizer)
        session.run(io)
        return float(anchors[loss].mean(dtype=np.float32))

    return step


class PipelinedLayers(Layers):
    """Each linear layer starts a stage, until there are enough."""

    def __init__(self, builder, dtype, scopes, stages):
        super().__init__(builder, dtype)
        self.scopes, self.stages = scopes, iter(range(stages))
        self.start_stage()

    def start_stage(self):
        if (stage := next(self.stages, None)) is not None:
            self.scopes.close()
            self.scopes.enter_context(self.builder.virtualGraph(stage))

    def linear(self, x, w, b):
        y = super().linear(x, w, b)
        self.start_stage()
        return y


def _options(workload, sharded, running_mean, stochastic, stages):
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = workload.replicas > 1, workload.replicas
    options.enableGradientAccumulation, options.accumulationFactor = workload.accumulation > 1, workload.accumulation
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    strategies = popart.MeanReductionStrategy
    options.meanAccumulationAndReplicationReductionStrategy = strategies.Running if running_mean else strategies.Post
    options.enableStochasticRounding = stochastic
    if stages > 1:
        options.enablePipelining, options.virtualGraphMode = True, popart.VirtualGraphMode.Manual
    if sharded:
        options.weightTensorLocationSettings.location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    if sharded or workload.sharded_state:
        location = options.optimizerStateTensorLocationSettings.location
        location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    return options


def _optimizer(workload, streamed_rate):
    values = {"defaultLearningRate": (workload.learning_rate, not streamed_rate)}
    clipping = [popart.ClipNormSettings.clipAllWeights(workload.clip_norm)] if workload.clip_norm else []
    if workload.optimizer == "sgd":
        return popart.SGD(values, clip_norm_settings=clipping)
    values |= {f"default{key.title()}": (value, True) for key, value in ADAM.items()}
    mode = popart.AdamMode.Lamb if workload.optimizer == "lamb" else popart.AdamMode.Adam
    wide = dict.fromkeys(("accl1_type", "accl2_type"), popart.DataType.FLOAT)
    return popart.Adam(values, mode=mode, clip_norm_settings=clipping, **wide)


def _callback_io(inputs, losses):
    slices = {name: itertools.cycle(array.reshape(-1, *array.shape[2:])) for name, array in inputs.items()}
    places = itertools.cycle(losses.reshape(-1, 1))
    return popart.PyStepIOCallback(
        lambda name, _: next(slices[name]), lambda _: None, lambda _: next(places), lambda _: None
    )
