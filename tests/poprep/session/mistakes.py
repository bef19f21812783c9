"""Programs with one distributed mistake each, for 2 ranks. The arguments name the function and give its own."""

import os
import signal
import sys
import time

import numpy as np

import popart
import popdist
import popdist.popart
import poprep
import popxl
from poprep_collectives import waiting
from popxl import ops

ODD = poprep.rank() == 1
REPLICATION = "popdist" if popdist.isPopdistEnvSet() else 4


def build(shape=(2,), dtype=np.float32, group_size=None, sharded=False, value=0, step=ops.add):
    ir = popxl.Ir(replication=REPLICATION)
    with ir.main_graph, popxl.in_sequence():
        grouping = ir.replica_grouping(group_size=group_size)
        data = np.full((grouping.num_groups, *shape) if group_size else shape, value, dtype)
        if sharded:
            w, held = popxl.replica_sharded_variable(data, name="w")
        else:
            w = held = popxl.variable(data, name="w", replica_grouping=grouping)
        stream = popxl.h2d_stream((), held.dtype, name="x")
        held += ops.collectives.replicated_all_reduce(step(ops.host_load(stream), 1))
    session = popxl.Session(ir, "ipu_hw")
    return session, w, lambda x=1: session.run({stream: np.full(ir.instance_replication_factor, x, dtype)})


def popart_options(**options):
    settings = popart.SessionOptions()
    settings.enableReplicatedGraphs, settings.replicatedGraphCount = True, 4
    if popdist.isPopdistEnvSet():
        popdist.popart.configureSessionOptions(settings)
    for name, value in options.items():
        setattr(settings, name, value)
    return settings


def popart_session(**options):
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2]), "x")
    w = builder.addInitializedInputTensor(np.ones(2, np.float32), "w")
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.mul([x, w])], 1.0)
    session = popart.TrainingSession(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(1, []),
        loss=loss,
        optimizer=popart.ConstSGD(0.1),
        deviceInfo=popart.DeviceManager().acquireAvailableDevice(4),
        userOptions=popart_options(**options),
    )
    session.prepareDevice()
    session.weightsFromHost()
    return session


def train(run_on_odd_rank=lambda: None):
    session, _, run = build()
    with session:
        run()
        if ODD:
            run_on_odd_rank()
        run()


def other_programs():
    for difference in [{"dtype": np.float16}, {"group_size": 2}, {"step": ops.mul}]:
        try:
            build(**difference if ODD else {})
        except popart.popart_exception as error:
            sys.stdout.write(f"{error}\n" * ODD)
    build(shape=(3,) if ODD else (2,))


def other_option():
    popart_session(enableStochasticRounding=ODD)


def lone_read():
    session, _, run = build(sharded=True)
    with session:
        run()
        if ODD:
            session.weights_to_host()  # lone_read: reads
        run()


def lone_save(path):
    location = popart.TensorLocation(popart.TensorStorage.OnChip, popart.ReplicatedTensorSharding.On)
    session = popart_session(weightTensorLocationSettings=popart.TensorLocationSettings(location, 1, 1))
    if ODD:
        session.modelToHost(path)  # lone_save: saves
    session.weightsFromHost()


def extra_run():
    session, _, run = build()
    with session:
        for _ in range(4 if ODD else 3):
            run()


def exception():
    train(lambda: {}["missing"])


def exception_before_mpi():
    if ODD:
        raise ValueError("no data here")
    train()


def exception_in_callback():
    def give(name, prefetch):
        if ODD:
            raise OSError("the loader broke")
        return np.ones(2, np.float32)

    popart_session().run(popart.PyStepIOCallback(give, lambda name: None, lambda name: None, lambda name: None))


def exits(status):
    train(lambda: sys.exit(int(status)))


def exits_before_mpi(status):
    if ODD:
        sys.exit(int(status))
    train()


def killed():
    train(lambda: os.kill(os.getpid(), signal.SIGKILL))


def stuck():
    from mpi4py import MPI

    session, _, run = build()
    with session:
        run()
        os.environ["POPREP_TIMEOUT"], waiting.WARNING_SECONDS = "1", 0.2
        if ODD:
            MPI.COMM_WORLD.recv(source=0)
        run()


def stuck_before_mpi():
    os.environ["POPREP_TIMEOUT"] = "1"
    if ODD:
        time.sleep(600)
    train()


def slow():
    waiting.WARNING_SECONDS = 0.1
    train(lambda: time.sleep(0.6))


def divergent_branch():
    ir = popxl.Ir(replication=REPLICATION)
    with ir.main_graph:
        taken = popxl.variable(np.array([1, 1, 1, 0], bool), replica_grouping=ir.replica_grouping(group_size=1))
        x = popxl.variable(np.float32(1))
        reduce = ir.create_graph(lambda x: ops.collectives.replicated_all_reduce(x), x)  # divergent_branch: reduces
        x += ops.conditional(taken, reduce, ir.create_graph(lambda x: x + 1, x), [x], [x])[0]
    with popxl.Session(ir, "ipu_hw") as session:
        session.run()


def divergent_loop():
    builder = popart.Builder()
    trips = builder.addInputTensor(popart.TensorInfo("INT32", []), "trips")
    body = builder.createSubgraphBuilder()
    _, going, x = (body.addInputTensor(popart.TensorInfo(dtype, [])) for dtype in ("INT64", "BOOL", "FLOAT"))
    body.addOutputTensor(going)
    body.addOutputTensor(body.aiGraphcore.replicatedallreduce([x]))  # divergent_loop: reduces
    start = [builder.aiOnnx.constant(np.array(value)) for value in (True, np.float32(1))]
    (y,) = builder.aiOnnx.loop([trips, *start], 1, body)
    device, options = popart.DeviceManager().acquireAvailableDevice(4), popart_options()
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [y]), device, userOptions=options)
    session.prepareDevice()
    own = np.int32([2, 2, 2, 1])[options.globalReplicaOffset :][: options.replicatedGraphCount]
    session.run(popart.PyStepIO({trips: own}, session.initAnchorArrays()))


def other_weights():
    session, _, run = build(value=poprep.rank())
    with session:
        run(1)


def other_inputs():
    session, _, run = build()
    with session:
        run(poprep.rank())


def one_other_element():
    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        ops.host_store(
            popxl.d2h_stream((), popxl.float32),
            ops.sum(ops.host_load(x := popxl.h2d_stream((1 << 20,), popxl.float32, name="x"))),
        )
    data = np.zeros((2, 1 << 20), np.float32)
    data[1, 12_344] = ODD
    with popxl.Session(ir) as session:
        session.run({x: data})


def too_many_replicas():
    ir = popxl.Ir(replication=65_537)
    popxl.Session(ir, "ipu_hw")


def huge_tensor():
    ir = popxl.Ir(replication=REPLICATION)
    with ir.main_graph:
        column = popxl.variable(np.ones((1 << 22, 1), np.float32))
        column += ops.sum(column * column.T)  # huge_tensor: multiplies
    popxl.Session(ir, "ipu_hw")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
