import multiprocessing
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

import popart
import popdist
import popdist.popart
import popxl
from poprep.testing import run_on_ranks
from popxl import ops


@pytest.fixture
def second_of_three(monkeypatch):
    settings = {"NUM_TOTAL_REPLICAS": 9, "NUM_LOCAL_REPLICAS": 3, "REPLICA_INDEX_OFFSET": 3}
    for name, value in (settings | {"NUM_IPUS_PER_REPLICA": 2, "LOCAL_INSTANCE_INDEX": 1}).items():
        monkeypatch.setenv(f"POPDIST_{name}", str(value))


def place():
    return (
        (popdist.isPopdistEnvSet(), popdist.isUniformReplicasPerInstance()),
        (popdist.getInstanceIndex(), popdist.getLocalInstanceIndex(), popdist.getNumInstances()),
        (popdist.getReplicaIndexOffset(), popdist.getNumLocalReplicas(), popdist.getNumTotalReplicas()),
        popdist.getNumIpusPerReplica(),
    )


def test_without_a_launcher_there_is_one_replica():
    assert place() == ((False, True), (0, 0, 1), (0, 1, 1), 1)
    assert popdist.execute_on_instances({0}, dict, a=1) == {"a": 1}


def test_the_environment_places_an_instance(second_of_three):
    assert place() == ((True, True), (1, 1, 3), (3, 3, 9), 2)
    assert popdist.checkNumIpusPerReplica(2) and not popdist.checkNumIpusPerReplica(1)
    options = popart.SessionOptions()
    popdist.popart.configureSessionOptions(options)
    assert (options.enableReplicatedGraphs, options.replicatedGraphCount) == (True, 3)
    assert options.enableDistributedReplicatedGraphs
    assert (options.globalReplicaOffset, options.globalReplicationFactor) == (3, 9)


def test_the_device_holds_the_instances_replicas(second_of_three):
    with popdist.popart.getDevice(2) as device:
        assert (device.numIpus, device.id, device.isAttached) == (8, popdist.getDeviceId(), True)
    assert not popdist.popart.getDevice(connectionType=popart.DeviceConnectionType.OnDemand).isAttached
    with pytest.raises(popart.popart_exception, match="poprun --ipus-per-replica 4"):
        popdist.getDeviceId(4)


def test_an_instance_larger_than_any_device_is_refused(second_of_three, monkeypatch):
    monkeypatch.setenv("POPDIST_NUM_IPUS_PER_REPLICA", str(1 << 20))
    with pytest.raises(popart.popart_exception, match=r"needs 3,145,728 IPUs.*more instances"):
        popdist.getDeviceId()


@pytest.mark.parametrize(("offset", "message"), [("three", "whole number"), ("4", "not one of the equal parts of 9")])
def test_bad_variables_are_refused(second_of_three, monkeypatch, offset, message):
    monkeypatch.setenv("POPDIST_REPLICA_INDEX_OFFSET", offset)
    with pytest.raises(popart.popart_exception, match=message):
        popdist.getInstanceIndex()


def test_only_chosen_instances_execute(second_of_three):
    assert popdist.execute_on_instances({0, 2}, pytest.fail) is None
    assert popdist.execute_on_instances([1], max, 3, 4) == 4
    with pytest.raises(ValueError, match="no instance 3: this job has instances 0 to 2"):
        popdist.execute_on_instances({3}, print)


def test_the_backend_can_be_started_and_ended():
    popdist.registerBackend("libpopdist_backend.so")
    popdist.registerDefaultBackend()
    for start in (popdist.init, popdist.initializeBackend):
        start()
        popdist.synchronize()
        assert popdist.isBackendInitialized()
        popdist.finalizeBackend()
        assert not popdist.isBackendInitialized()


def test_plain_mpirun_warns_once_that_every_rank_is_instance_0():
    def on_rank():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            indices = popdist.getInstanceIndex(), popdist.getInstanceIndex()
        return indices, [("is 0 on every rank" in str(warning.message), warning.filename) for warning in caught]

    assert run_on_ranks(on_rank, 2) == [((0, 0), [(True, __file__)])] * 2


def counting_session(collective):
    ir = popxl.Ir(replication="popdist")
    with ir.main_graph:
        count, one = popxl.variable(np.float32(0)), popxl.constant(np.float32(1))
        ops.add_(count, ops.collectives.replicated_all_reduce(one) if collective else one)
    return popxl.Session(ir, "ipu_hw"), count


def test_session_calls_are_confined_to_the_chosen_instances():
    def on_instance():
        together, _ = counting_session(collective=True)
        apart, count = counting_session(collective=False)
        with apart:
            popdist.execute_on_instances({0, 2}, lambda: (apart.run(), popdist.synchronize()))
            apart.run()
            counted = float(apart.get_tensor_data(count))
        with together:
            try:
                popdist.execute_on_instances({0}, together.run)
            except popart.popart_exception as error:
                return counted, str(error)
        return counted, None

    results = run_on_ranks(on_instance, 3, launcher="poprun", env={"POPREP_TIMEOUT": 60})
    assert [counted for counted, _ in results] == [2, 1, 2]
    assert results[0][1].startswith("Inside execute_on_instances({0}), AllReduce needs instance 1")


@pytest.mark.parametrize("launcher", ["mpirun", "poprun"])
def test_a_program_uses_mpi_and_starts_workers_while_a_session_is_open(launcher):
    def on_instance():
        session, count = counting_session(collective=True)
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        with session:
            wildcard = world.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
            session.run()
            world.send(f"from {world.rank}", 1 - world.rank)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                forked = pool.apply(popdist.getInstanceIndex)
            if not (child := os.fork()):
                sys.exit(0)
            script = "import popdist; from mpi4py import MPI; print(popdist.getInstanceIndex(), MPI.COMM_WORLD.size)"
            spawned = subprocess.check_output([sys.executable, "-c", script], text=True)
            session.run()
            return wildcard.wait(), forked, os.waitpid(child, 0)[1], spawned, float(session.get_tensor_data(count))

    expected = [(f"from {1 - index}", index, 0, f"{index} 1\n", 8) for index in range(2)]
    assert run_on_ranks(on_instance, 2, launcher=launcher, replicas=4) == expected
