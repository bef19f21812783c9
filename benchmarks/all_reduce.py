"""An all-reduce of 64 MB over 2 ranks, alone and as a step of each front end, against MPI's own."""

import statistics
import time

import numpy as np

import popart
import popxl
from benchmarks.sizes import sized
from benchmarks.targets import report
from poprep.testing import run_on_ranks
from poprep_collectives import Grouping, Layout, Operator, distributed
from poprep_collectives.job import connect
from poprep_collectives.reduction import Reduction

TAIL = 1000  # A session returns only this much of the sum, so that host transfers are not what is timed.


def with_collectives(x):
    transport = connect()
    own, layout = np.array([transport.rank]), Layout(transport.size, transport.size, transport.rank)

    def step():
        reduction = Reduction(Grouping.strided(transport.size), Operator.ADD, x.dtype)
        reduction.add(own, x[transport.rank, None], np.zeros(1, int))
        exchange = distributed.all_reduce(reduction, own, x.shape[1], layout)
        return distributed.run_together([exchange], transport, "sum")[0][0]

    return step


def with_popart(x):
    builder = popart.Builder(opsets={"ai.onnx": 11, "ai.graphcore": 1})
    own = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Ungrouped, 0))
    total = builder.aiGraphcore.replicatedallreduce([builder.addInitializedInputTensor(x, own)])
    tail = builder.aiGraphcore.slice([total], ends=[x.shape[1]], starts=[-TAIL], axes=[0])
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, len(x)
    options.constantWeights = False
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": len(x)})
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [tail]), device, userOptions=options)
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()

    def step():
        session.run(popart.PyStepIO({}, anchors))
        return anchors[tail][0]

    return step


def with_popxl(x):
    ir = popxl.Ir(replication=len(x))
    with ir.main_graph:
        own = popxl.variable(x, replica_grouping=ir.replica_grouping(group_size=1))
        tail = popxl.d2h_stream((TAIL,), own.dtype)
        popxl.ops.host_store(tail, popxl.ops.collectives.replicated_all_reduce(own)[-TAIL:])
    session = popxl.Session(ir, "ipu_model").__enter__()
    return lambda: session.run()[tail][0]


def on_each_rank():
    """Return {name: (poprep's seconds, MPI's seconds)}."""
    connect()  # poprep starts MPI, as it does for a user's program.
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    x = np.random.default_rng(0).random((world.size, sized(16_000_000, 2 * TAIL)), np.float32)

    def theirs():
        result = np.empty_like(x[0])
        world.Allreduce(x[world.rank], result)
        return result

    def timed(function):
        world.Barrier()
        start = time.perf_counter()
        function()
        return world.allreduce(time.perf_counter() - start, MPI.MAX)

    times = {}
    for name, prepare in (("collectives", with_collectives), ("popart", with_popart), ("popxl", with_popxl)):
        ours = prepare(x)
        result = ours()
        np.testing.assert_array_equal(result, theirs()[-len(result) :])
        times[name] = tuple(map(statistics.median, zip(*((timed(ours), timed(theirs)) for _ in range(15)))))
    return times


def main():
    for name, (own_time, mpi_time) in run_on_ranks(on_each_rank, 2, timeout=600)[0].items():
        report(f"{name} ({own_time * 1e3:.0f} ms) against MPI_Allreduce", own_time / mpi_time, at_most=1.5)
