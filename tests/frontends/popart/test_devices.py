import gc

import numpy as np
import pytest

import popart

manager = popart.DeviceManager()


@pytest.fixture(autouse=True)
def free_pod():
    gc.collect()  # Other tests' sessions may linger in tracebacks, and keep their devices attached.


def test_an_ipu_is_attached_through_one_device_at_a_time():
    pair = manager.enumerateDevices(numIpus=2)[-1]
    assert (pair.id, pair.driverIds, pair.isAttached) == (191, [126, 127], False)
    with manager.acquireDeviceById(127):
        assert not pair.attach()
        assert manager.tryAcquireDeviceById(127) is None
        assert manager.tryAcquireAvailableDevice(128) is None
        with pytest.raises(popart.popart_exception, match="Failed to acquire device with 128 IPUs"):
            manager.acquireAvailableDevice(128)
    assert pair.tryAttachUntilTimeout()
    del pair
    assert manager.acquireDeviceById(127).isAttached


def test_devices_that_attach_on_demand_do_not_collide():
    manager.setOnDemandAttachTimeout(0)
    devices = [manager.acquireAvailableDevice(8, 4, connectionType=popart.DeviceConnectionType.OnDemand) for _ in "ab"]
    assert [(device.isAttached, device.attach(), device.tilesPerIPU) for device in devices] == [(False, True, 4)] * 2


def test_a_device_may_be_larger_than_the_pod():
    with manager.acquireAvailableDevice(1024) as large, manager.acquireAvailableDevice(1) as small:
        assert (large.numIpus, small.numIpus, large.type) == (1024, 1, popart.DeviceType.Ipu)


def test_created_devices_follow_their_options():
    model = manager.createIpuModelDevice({"numIPUs": "3", "ipuVersion": "ipu21"})
    assert (model.numIpus, model.tilesPerIpu, model.version, model.numWorkerContexts) == (3, 4, "ipu21", 6)
    assert manager.createSimDevice({"tilesPerIPU": 8}).tilesPerIPU == 8
    assert "Type: Cpu" in repr(manager.createCpuDevice())
    offline = manager.createOfflineIpuFromDeviceInfo(model)
    assert (offline.type, offline.numIpus, offline.ipuVersion) == (popart.DeviceType.OfflineIpu, 3, "ipu21")
    assert manager.createOfflineIpuFromSystemString("IPU-POD16", 16).tilesPerIPU == 1472


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda: manager.acquireAvailableDevice(3), "power of two"),
        (lambda: manager.acquireAvailableDevice(connectionType=popart.DeviceConnectionType.Never), "Never"),
        (lambda: manager.acquireDeviceById(-1), "No such device"),
        (lambda: manager.createIpuModelDevice({"numIPUs": "two"}), "'numIPUs' must be a whole number"),
        (lambda: manager.createOfflineIPUDevice({"ipuVersion": "ipu9"}), "Unknown ipuVersion"),
        (lambda: manager.createOfflineIPUDevice({}).attach(), "offline"),
        (lambda: popart.syncPatternFromString("none"), "singlePipeline"),
    ],
)
def test_impossible_requests_are_refused(request_, message):
    with pytest.raises((popart.popart_exception, popart.poplar_exception), match=message):
        request_()


def test_sync_patterns_have_names():
    assert popart.syncPatternToString(popart.SyncPattern.ReplicaAndLadder) == "replicaAndLadder"
    assert popart.syncPatternFromString("singlePipeline") is popart.SyncPattern.SinglePipeline


@pytest.mark.parametrize("count", [4, 8 / 2, "4", np.int64(4)])
def test_a_count_of_ipus_is_taken_in_any_spelling(count):
    assert popart.DeviceManager().createIpuModelDevice({"numIPUs": count}).numIpus == 4
