"""Small sessions with state worth saving."""

import h5py
import numpy as np

import popart
import popdist
import popdist.popart
import poprep
import popxl
from popxl import ops
from tests.frontends.popart.sessions import floats, ipus, options, prepared, scaling
from tests.poprep.compiler.training.sessions import sharded

SHAPES = {"w1": (5, 7), "w2": (7, 3)}


def mlp(seed=0, dropout=True, batch_norm=False, shapes=SHAPES, dtype=np.float32):
    rng, builder = np.random.default_rng(seed), popart.Builder()
    h = builder.addInputTensor("FLOAT" if dtype == np.float32 else "FLOAT16", [4, 5], "x")
    for name, shape in shapes.items():
        weight = builder.addInitializedInputTensor(rng.uniform(-1, 1, shape).astype(dtype), name)
        h = builder.aiOnnx.tanh([builder.aiOnnx.matmul([h, weight])])
        if dropout:
            (h,) = builder.aiOnnx.dropout([h], 1, ratio=0.25)
    if batch_norm:
        given = [builder.addInitializedInputTensor(np.ones(3, dtype), x) for x in ("scale", "bias", "mean", "var")]
        h = builder.aiOnnx.batchnormalization([builder.aiOnnx.unsqueeze([h], [2]), *given], 5)[0]
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.mul([h, h])], 1.0, debugContext="loss")
    return builder.getModelProto(), loss


def adam(**values):
    return popart.Adam({"defaultLearningRate": (0.01, False), **values})


def make(model=None, optimizer=adam, replicas=1, shard=False, device=None, batches=1, **fields):
    """An unprepared session, for inference if `optimizer` is None. It follows poprun if that started it."""
    (proto, loss), settings = model or mlp(), options(replicas, **fields)
    if shard:
        settings.weightTensorLocationSettings = sharded(storage=popart.TensorStorage.OffChip)
        settings.optimizerStateTensorLocationSettings = sharded()
    if popdist.isPopdistEnvSet():
        popdist.popart.configureSessionOptions(settings)
    flow, device = popart.DataFlow(batches, [loss]), device or ipus(settings.replicatedGraphCount)
    if optimizer is None:
        return popart.InferenceSession(proto, flow, device, userOptions=settings)
    optimizer = optimizer() if callable(optimizer) else optimizer
    return popart.TrainingSession(proto, flow, loss, optimizer, device, userOptions=settings)


def ready(session, seed=7):
    session.prepareDevice()
    if seed is not None and "randomSeed___fromHost" in session._core.host:
        session.setRandomSeed(seed)
    session.weightsFromHost()
    return session


def steps(session, first, count):
    """Run on data that depends on the step alone, and return the losses."""
    core, losses = session._core, []
    dtype, visible = core.program.streams["x"].type.dtype, core.distribution.visible
    for step in range(first, first + count):
        shape = (session.dataFlow.batchesPerStep() * session.accumulationFactor, core.program.replicas, 4, 5)
        x = np.random.default_rng(step).standard_normal(shape).astype(dtype)[:, visible.start : visible.stop]
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO({"x": x.copy()}, anchors))
        losses.append(anchors[session.dataFlow.anchors()[0]].tolist())
    return losses


def two_factors(frozen, first=(1, 2)):
    """y = x * w * u, with w frozen if asked."""
    builder, h, _ = scaling(first)
    y = builder.aiOnnx.mul([h, builder.addInitializedInputTensor(floats(1, 1), "u")])
    loss = builder.aiGraphcore.identityloss([y], reduction=popart.ReductionType.Sum)
    if frozen:
        builder.freezeInitializers(["w"])
    return prepared(builder, [y], loss=loss, optimizer=adam()), y


def on_device(session):
    """The bytes of all that a checkpoint holds."""
    return as_bytes(session._core.weights_to_host(list(session._core.saved_variables)))


def as_bytes(tensors):
    return {name: (x.dtype.name, x.shape, x.tobytes()) for name, x in tensors.items()}


def holding(values, replicas=1):
    """A PopXL session that adds nothing to these variables, and the variables."""
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        variables = {name: popxl.variable(value, name=name) for name, value in values.items()}
        ops.host_store(popxl.d2h_stream((), popxl.int32), popxl.constant(0, popxl.int32))
    return popxl.Session(ir, "cpu"), variables


def counting(replicas, storage="chip", drift=False, groups=1, stride=1, **arguments):
    """A PopXL session whose run adds 1 to `v`, or with `drift` the replica's index; and `v`."""
    ir = popxl.Ir(replicas)
    grouping = ir.replica_grouping(stride, replicas // groups)
    data = np.arange(groups * 7, dtype=np.float32).reshape((groups, 7) if groups > 1 else 7)
    with ir.main_graph, popxl.in_sequence():
        amount = popxl.constant(np.arange(replicas, dtype=np.float32) if drift else 1.0)
        amount = ops.collectives.replicated_slice(amount).reshape(()) if drift else amount
        if storage == "remote":
            buffer = popxl.remote_buffer((7,), popxl.float32)
            v = popxl.remote_variable(data, buffer, name="v", replica_grouping=grouping)
            ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + amount)
        elif storage == "sharded":
            v, shard = popxl.replica_sharded_variable(data, name="v", replica_grouping=grouping, **arguments)
            shard += amount
        else:
            v = shard = popxl.variable(data, name="v", replica_grouping=grouping, **arguments)
            shard += amount
    return popxl.Session(ir, "cpu"), v


def cut(whole, groups, axis):
    return np.stack(np.split(whole, groups, axis)) if groups > 1 else whole


def grouped(value, groups, shards=1):
    """A PopXL session whose run leaves `v` as it is, and `v`."""
    ir = popxl.Ir(groups * shards)
    arguments = {"name": "v", "replica_grouping": ir.replica_grouping(group_size=shards)}
    with ir.main_graph:
        if shards > 1:
            v, shard = popxl.replica_sharded_variable(value, **arguments)
        else:
            v = shard = popxl.variable(value, **arguments)
        shard += 0
    return popxl.Session(ir), v


def flip(path, offset):
    with open(path, "r+b") as stream:
        stream.seek(offset)
        (byte,) = stream.read(1)
        stream.seek(offset)
        stream.write(bytes([byte ^ 0x10]))


def damage(path, dataset):
    """Flip a byte of one dataset."""
    with h5py.File(path) as file:
        offset = file[dataset].id.get_offset()
    flip(path, offset)


def trained(path, **arguments):
    session = ready(make(**arguments))
    steps(session, 0, 2)
    poprep.save_checkpoint(session, path)
    return session
