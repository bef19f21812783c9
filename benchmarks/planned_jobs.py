"""Jobs whose speed on a Pod is public, built through `popart` and `popxl` without weights.

The layouts are those of the configuration files in Graphcore's examples repository: PopART's BERT at v2.4.0 and v3.1.0,
TensorFlow's ResNet-50 at v2.5.0, and PopXL's fifth tutorial.
"""

from dataclasses import dataclass

import numpy as np

import popart
import poprep
import popxl
from ipusim.devices import find_system
from popxl import ops


class Network:
    """A Builder for float16 models."""

    def __init__(self):
        self.builder = popart.Builder()
        self.onnx, self.graphcore = self.builder.aiOnnx, self.builder.aiGraphcore

    def weight(self, name, *shape):
        return self.builder.addInitializedInputTensor(np.broadcast_to(np.float16(0), shape), name)

    def indices(self, name, count):
        return self.builder.addInputTensor("INT32", [count], name)

    def dense(self, x, name, inputs, outputs):
        product = self.onnx.matmul([x, self.weight(f"{name}/weight", inputs, outputs)], name)
        return self.onnx.add([product, self.weight(f"{name}/bias", outputs)], f"{name}/biased")

    def checkpoint(self, x):
        return self.builder.checkpointOutput([x])[0]

    def likelihood_loss(self, logits, labels):
        return self.graphcore.nllloss([self.onnx.softmax([logits], 1), labels])

    def session(self, name, loss, optimizer, options, ipus, steps=1):
        device = popart.DeviceManager().createOfflineIPUDevice({"numIPUs": ipus})
        flow = popart.DataFlow(steps, {loss: popart.AnchorReturnType("Sum")})
        proto = self.builder.getModelProto()
        return popart.TrainingSession(proto, flow, loss, optimizer, device, userOptions=options, name=name)


def data_parallel(replicas, micro_batch, batch):
    """Options that split `batch` into micro-batches on `replicas`."""
    accumulation, rest = divmod(batch, replicas * micro_batch)
    if rest or not accumulation:
        raise ValueError(f"A batch of {batch:,} is not a multiple of {replicas} replicas x micro-batch {micro_batch}.")
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, replicas
    options.enableGradientAccumulation, options.accumulationFactor = True, accumulation
    return options


@dataclass(frozen=True)
class BertSize:
    hidden: int
    heads: int
    layers_per_ipu: tuple[int, ...]
    """The first IPU also has the embeddings and the loss."""
    tokens: int
    """The most that a micro-batch holds."""


BERT_SIZES = {"base": BertSize(768, 12, (0, 4, 4, 4), 4096), "large": BertSize(1024, 16, (3, 7, 7, 7), 1024)}
VOCABULARY, POSITIONS, MASKED_SHARE = 30_400, 512, 0.15


class Bert(Network):
    """Pre-training with the masked-word loss alone, and no dropout on the attention weights."""

    def __init__(self, size, length, micro_batch):
        super().__init__()
        self.size, self.hidden, self.length, self.rows = size, size.hidden, length, micro_batch

    def norm(self, x, name):
        parameters = [self.weight(f"{name}/{part}", self.hidden) for part in ("gamma", "beta")]
        return self.graphcore.groupnormalization([x, *parameters], 1, debugContext=name)[0]

    def dropout(self, x):
        return self.onnx.dropout([x], 1, 0.1)[0]

    def heads(self, x, name, order):
        projected = self.dense(x, name, self.hidden, self.hidden)
        split = self.graphcore.reshape(projected, [self.rows, self.length, self.size.heads, -1])
        return self.onnx.transpose([split], order)

    def layer(self, x, name):
        hidden = self.hidden
        query, value = (self.heads(x, f"{name}/{part}", [0, 2, 1, 3]) for part in ("query", "value"))
        scores = self.onnx.matmul([query, self.heads(x, f"{name}/key", [0, 2, 3, 1])], f"{name}/scores")
        weights = self.onnx.softmax([self.graphcore.scale([scores], (hidden // self.size.heads) ** -0.5)], 3)
        mixed = self.onnx.transpose([self.onnx.matmul([weights, value])], [0, 2, 1, 3])
        attended = self.dense(self.graphcore.reshape(mixed, [-1, hidden]), f"{name}/output", hidden, hidden)
        x = self.norm(self.onnx.add([x, self.dropout(attended)]), f"{name}/norm1")
        wide = self.graphcore.gelu([self.dense(x, f"{name}/up", hidden, 4 * hidden)])
        narrow = self.dropout(self.dense(wide, f"{name}/down", 4 * hidden, hidden))
        return self.checkpoint(self.norm(self.onnx.add([x, narrow]), f"{name}/norm2"))

    def embed(self, words):
        tables = {"tokens": words, "token positions": self.weight("positions", POSITIONS, self.hidden)}
        parts = [self.onnx.gather([x, self.indices(name, self.rows * self.length)]) for name, x in tables.items()]
        return self.checkpoint(self.dropout(self.norm(self.onnx.add(parts), "embedding/norm")))

    def masked_loss(self, x, words):
        masked = self.rows * max(round(MASKED_SHARE * self.length), 1)
        x = self.onnx.gather([x, self.indices("masked positions", masked)])
        x = self.norm(self.graphcore.gelu([self.dense(x, "head", self.hidden, self.hidden)]), "head/norm")
        logits = self.onnx.matmul([x, self.onnx.transpose([words])], "logits")
        return self.likelihood_loss(logits, self.indices("labels", masked))

    def loss(self):
        """The loss shares the embedding table, so a last stage returns to the first IPU."""
        builder, counts, words = self.builder, self.size.layers_per_ipu, self.weight("words", VOCABULARY, self.hidden)
        for ipu, count in enumerate(counts):
            with builder.virtualGraph(ipu), builder.pipelineStage(ipu):
                if ipu == 0:
                    x = self.embed(words)
                for index in range(count):
                    x = self.layer(x, f"layer{sum(counts[:ipu]) + index}")
        with builder.virtualGraph(0), builder.pipelineStage(len(counts)):
            return self.masked_loss(x, words)


@poprep.without_weights()
def bert(size, length, batch, system, micro_batch=None):
    """Report on one step of BERT pre-training: replicas of 4 pipelined IPUs, and Lamb with sharded, off-chip state."""
    shape, ipus = BERT_SIZES[size], find_system(system).ipus
    micro_batch = micro_batch or 1 << max(shape.tokens // length, 1).bit_length() - 1
    network = Bert(shape, length, micro_batch)
    options = data_parallel(max(ipus // len(shape.layers_per_ipu), 1), micro_batch, batch)
    options.virtualGraphMode, options.enablePipelining = popart.VirtualGraphMode.Manual, True
    options.autoRecomputation = popart.RecomputationType.Pipeline
    location = options.optimizerStateTensorLocationSettings.location
    location.storage, location.replicatedTensorSharding = (
        popart.TensorStorage.OffChip,
        popart.ReplicatedTensorSharding.On,
    )
    optimizer = popart.Adam({"defaultLearningRate": (0.006, False)}, mode=popart.AdamMode.LambNoBias)
    return poprep.report(network.session(f"BERT-{size}", network.loss(), optimizer, options, ipus), system)


class ResNet50(Network):
    """Version 1.5, on 8-bit images. Batch norm takes each replica's own statistics."""

    CHECKPOINTS = frozenset({(0, 0), (0, 2), (1, 0), (1, 2), (2, 0), (2, 3)})

    def convolve(self, x, name, inputs, outputs, side, stride=1):
        weight = self.weight(f"{name}/weight", outputs, inputs, side, side)
        y = self.onnx.conv([x, weight], pads=[side // 2] * 4, strides=[stride] * 2, debugContext=name)
        parameters = [self.weight(f"{name}/{part}", outputs) for part in ("gamma", "beta", "mean", "variance")]
        return self.onnx.batchnormalization([y, *parameters], 5, debugContext=f"{name}/norm")[0]

    def block(self, x, name, inputs, width, stride):
        y = self.onnx.relu([self.convolve(x, f"{name}/narrow", inputs, width, 1)])
        y = self.onnx.relu([self.convolve(y, f"{name}/spatial", width, width, 3, stride)])
        y = self.convolve(y, f"{name}/widen", width, 4 * width, 1)
        if inputs != 4 * width:
            x = self.convolve(x, f"{name}/shortcut", inputs, 4 * width, 1, stride)
        return self.onnx.relu([self.onnx.add([x, y])])

    def loss(self, micro_batch):
        x = self.onnx.cast([self.builder.addInputTensor("UINT8", [micro_batch, 3, 224, 224], "images")], "FLOAT16")
        x = self.onnx.relu([self.convolve(x, "stem", 3, 64, 7, 2)])
        x, channels = self.onnx.maxpool([x], 1, [3, 3], pads=[1] * 4, strides=[2, 2])[0], 64
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for index in range(blocks):
                stride = 2 if stage and not index else 1
                x, channels = self.block(x, f"stage{stage}/{index}", channels, 64 << stage, stride), 256 << stage
                if (stage, index) in self.CHECKPOINTS:
                    x = self.checkpoint(x)
        x = self.onnx.flatten([self.onnx.globalaveragepool([x])])
        return self.likelihood_loss(self.dense(x, "classes", channels, 1000), self.indices("labels", micro_batch))


RESNET_STEPS_IN_A_RUN = 100


@poprep.without_weights()
def resnet50(batch, system, micro_batch=None):
    """Report on ResNet-50 training: a replica on each IPU, SGD with momentum, and recomputation between 6 checkpoints.

    The default micro-batch is the largest of 20 or fewer images that divides a replica's share of the batch.
    """
    ipus, network = find_system(system).ipus, ResNet50()
    micro_batch = micro_batch or next(rows for rows in range(20, 0, -1) if batch // ipus % rows == 0)
    options = data_parallel(ipus, micro_batch, batch)
    options.autoRecomputation = popart.RecomputationType.Pipeline
    optimizer = popart.SGD(
        {"defaultLearningRate": (0.1, False), "defaultMomentum": (0.9, True)},
        accumulatorAndMomentum=popart.SGDAccumulatorAndMomentum.Separate,
    )
    session = network.session("ResNet-50", network.loss(micro_batch), optimizer, options, ipus, RESNET_STEPS_IN_A_RUN)
    return poprep.report(session, system)


MLP_LAYERS = ((784, 512), (512, 512), (512, 512), (512, 10))
MLP_SHARDED_FROM = 512


def mlp(x, *weights):
    for index in range(0, len(weights), 2):
        x = (ops.gelu(x) if index else x) @ weights[index] + weights[index + 1]
    return x


def mlp_variables():
    return [popxl.variable(np.zeros(shape, np.float32)) for pair in MLP_LAYERS for shape in (pair, pair[1:])]


def loaded(shape, dtype=popxl.float32):
    return ops.host_load(popxl.h2d_stream(shape, dtype))


def store(x):
    ops.host_store(popxl.d2h_stream(x.shape, x.dtype), x)


@poprep.without_weights()
def tutorial_inference(system):
    """Report on the tutorial's inference: 80 images through a float32 MLP on one IPU."""
    ir = popxl.Ir()
    with ir.main_graph:
        store(mlp(loaded((80, 784)), *mlp_variables()))
    return poprep.report(popxl.Session(ir, "cpu"), system)


@poprep.without_weights()
def tutorial_training(system):
    """Report on the tutorial's training: 4 replicas, 4 micro-batches of 8, and Adam with sharded, remote state."""
    ir = popxl.Ir(replication=4)
    with ir.main_graph, popxl.in_sequence():
        weights, totals = mlp_variables(), mlp_variables()
        forward = ir.create_graph(mlp, popxl.TensorSpec((8, 784), popxl.float32), *weights)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])
        for count in range(4):
            call = ops.call_with_info(forward, loaded((8, 784)), *weights)
            loss, dy = ops.nll_loss_with_softmax_grad(ops.softmax(call.outputs[0], 1), loaded((8,), popxl.int32))
            store(loss)
            for total, gradient in zip(totals, ops.call(backward.graph, dy, inputs_dict=backward.inputs_dict(call))):
                ops.var_updates.accumulate_mean_(total, gradient, count)
        for weight, total in zip(weights, totals):
            remote_adam_step(weight, total)
    return poprep.report(popxl.Session(ir, "cpu"), system)


def remote_adam_step(weight, gradient):
    collectives, is_sharded = ops.collectives, weight.nelms >= MLP_SHARDED_FROM
    if is_sharded:
        gradient = collectives.replicated_reduce_scatter(gradient, "mean", None, True)
        own = collectives.replica_sharded_slice(weight)
    else:
        gradient, own = collectives.replicated_all_reduce(gradient, "mean"), weight
    specs = [(own.shape, popxl.float16), (own.shape, popxl.float32), ((), popxl.float32)]
    buffers = [popxl.remote_buffer(shape, dtype, 1) for shape, dtype in specs]
    first, second, step = state = [ops.remote_load(buffer, 0) for buffer in buffers]
    ops.var_updates.accumulate_moving_average_(first, gradient, 0.9)
    ops.var_updates.accumulate_moving_average_square_(second, gradient, 0.999)
    ops.scaled_add_(own, ops.var_updates.adam_updater(first, second, own, step, None, 0.9, 0.999), b=-1e-3)
    for buffer, tensor in zip(buffers, state):
        ops.remote_store(buffer, 0, tensor)
    if is_sharded:
        ops.var_updates.copy_var_update_(weight, collectives.replicated_all_gather(own).reshape(weight.shape))
