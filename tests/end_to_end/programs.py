"""The same MLP with dropout in both front ends. Each returns its results and the replicas that this rank computed."""

import numpy as np

import popart
import popxl
from popxl import ops

STEPS, ACCUMULATION, BATCH, WIDTH, CLASSES = 3, 2, 4, 13, 5


def data(replicas, seed=0):
    rng = np.random.default_rng(seed)
    weights = [rng.standard_normal(shape, np.float32) / 4 for shape in ((WIDTH, 17), (17, CLASSES))]
    leading = (STEPS, ACCUMULATION, replicas, BATCH)
    return weights, rng.standard_normal((*leading, WIDTH), np.float32), rng.integers(0, CLASSES, leading, np.int32)


def watch(session):
    seen = set()
    session._core.engine.observer = lambda instruction, team, *values: seen.update(team.replicas.tolist())
    return seen


def train_with_popart(replicas, weights, x, labels):
    builder = popart.Builder()
    x_id = builder.addInputTensor(popart.TensorInfo("FLOAT", [BATCH, WIDTH]), "x")
    labels_id = builder.addInputTensor(popart.TensorInfo("INT32", [BATCH]), "labels")
    w0, w1 = (builder.addInitializedInputTensor(w, f"w{index}") for index, w in enumerate(weights))
    (hidden,) = builder.aiOnnx.dropout([builder.aiOnnx.relu([builder.aiOnnx.matmul([x_id, w0])])], 1, ratio=0.25)
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([builder.aiOnnx.matmul([hidden, w1])]), labels_id])
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, replicas
    options.enableGradientAccumulation, options.accumulationFactor = True, ACCUMULATION
    options.optimizerStateTensorLocationSettings.location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    options.optimizerStateTensorLocationSettings.minElementsForReplicatedTensorSharding = 1
    device = popart.DeviceManager().acquireAvailableDevice(8)
    flow, optimizer = popart.DataFlow(STEPS, [loss]), popart.Adam({"defaultLearningRate": (0.01, True)})
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, optimizer, device, userOptions=options)
    session.prepareDevice()
    session.setRandomSeed(7)
    session.weightsFromHost()
    seen, anchors = watch(session), session.initAnchorArrays()
    session.run(popart.PyStepIO({x_id: x, labels_id: labels}, anchors))
    trained = {w0: np.empty_like(weights[0]), w1: np.empty_like(weights[1])}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(trained))
    device.detach()
    return [anchors[loss], *trained.values()], seen


def train_with_popxl(replicas, weights, x, labels):
    def loss_of(x, labels, seed, w0, w1):
        return ops.nll_loss(ops.softmax(ops.dropout(ops.relu(x @ w0), seed, 0.25) @ w1, axis=1), labels)

    def step(w0: popxl.TensorByRef, shard: popxl.TensorByRef):
        w1 = ops.collectives.replicated_all_gather(shard)
        call = ops.call_with_info(forward, *map(ops.host_load, streams), w0, w1)
        ops.host_store(losses, call.outputs[0])
        g0, g1 = ops.call(backward.graph, popxl.constant(1.0), inputs_dict=backward.inputs_dict(call))
        ops.scaled_add_(w0, ops.collectives.replicated_all_reduce(g0, "mean"), b=-0.1)
        ops.scaled_add_(shard, ops.collectives.replicated_reduce_scatter(g1, "mean", None, True), b=-0.1)

    ir = popxl.Ir(replication=replicas)
    ir.num_host_transfers = transfers = STEPS * ACCUMULATION
    inputs = [a.reshape(transfers, *a.shape[2:]) for a in (x, labels)]
    inputs.append(popxl.create_seeds(7, batches_per_step=transfers, replicas=replicas))
    with ir.main_graph:
        streams = [
            popxl.h2d_stream(a.shape[2:], popxl.dtype.as_dtype(a), n) for a, n in zip(inputs, ("x", "y", "seed"))
        ]
        losses = popxl.d2h_stream((), popxl.float32, "loss")
        w0, (w1, shard) = popxl.variable(weights[0], name="w0"), popxl.replica_sharded_variable(weights[1], name="w1")
        whole = popxl.TensorSpec(weights[1].shape, popxl.float32)
        forward = ir.create_graph(loss_of, *(stream.spec for stream in streams), w0, whole)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[3:])
        ops.repeat(ir.create_graph(step, w0, shard), transfers, w0, shard)
    with popxl.Session(ir, "ipu_hw") as session:
        seen = watch(session)
        outputs = session.run(dict(zip(streams, inputs)))
    return [outputs[losses], session.get_tensor_data(w0), session.get_tensor_data(w1)], seen


PROGRAMS = [train_with_popart, train_with_popxl]
