"""Setting options, and what reaches the session."""

import pytest
import torch

import popdist.poptorch
import poprep
import poptorch
from tests.frontends.poptorch.support import Classifier, batch, on_device, replicated


def test_options_in_use_are_frozen_and_a_clone_is_not():
    options = poptorch.Options()
    poptorch.inferenceModel(Classifier(), options)
    for change in (options.deviceIterations, options.Training.gradientAccumulation):
        with pytest.raises(AttributeError, match="frozen"):
            change(2)
    assert options.clone().Training.gradientAccumulation(2).gradient_accumulation == 2


def test_options_come_from_a_file_and_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", '{"outputMode": ["OutputMode.EveryN", 2], "deviceIterations": 8}')
    path = tmp_path / "options.conf"
    path.write_bytes(
        b"\xef\xbb\xbf# Saved on Windows\r\n\r\n  deviceIterations(4)\r\nTraining.gradientAccumulation(3)\r\n"
    )
    options = poptorch.Options().loadFromFile(path)
    assert (options.device_iterations, options.Training.gradient_accumulation) == (4, 3)
    assert (options.output_mode, options.output_return_period) == (poptorch.OutputMode.EveryN, 2)
    path.write_text("deviceIterations(4)\nreplicationFactor(2\n")
    with pytest.raises(poptorch.ConfigFileError, match="line 2"):
        options.loadFromFile(path)


def test_popart_s_options_are_reached_by_name():
    options = replicated(2)
    options._Popart.set("batchSerializationSettings.factor", 2).set("accumulationAndReplicationReductionType", 0)
    options._Popart.set("accumulateOuterFragmentSettings.excludedVirtualGraphs", ["0"])
    summing, averaging = Classifier(), Classifier()
    executor = poptorch.trainingModel(summing, options, torch.optim.SGD(summing.parameters(), lr=0.1))
    executor(*batch())
    poptorch.trainingModel(averaging, replicated(2), torch.optim.SGD(averaging.parameters(), lr=0.2))(*batch())
    torch.testing.assert_close(summing.state_dict(), averaging.state_dict())
    assert poprep.session.core_of(executor).program.execution.batch_serialisation == 2

    options = poptorch.Options()
    options._Popart.set("outlineTreshold", 1)
    with pytest.raises(poptorch.Error, match=r"Unknown option 'outlineTreshold'.*outlineThreshold"):
        on_device(torch.neg, torch.ones(1), options=options)


def test_the_environment_can_choose_the_model_device(monkeypatch):
    with pytest.raises(poptorch.Error, match="power of 2"):
        on_device(torch.neg, torch.ones(3), options=replicated(3))
    assert on_device(torch.neg, torch.ones(3), options=replicated(3).autoRoundNumIPUs()).tolist() == [-1] * 3
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    assert not poptorch.ipuHardwareIsAvailable()
    assert on_device(torch.neg, torch.ones(3), options=replicated(3)).tolist() == [-1] * 3


def test_floating_point_exceptions_stop_a_call():
    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    with pytest.raises(poptorch.Error, match="Floating-point exception"):
        on_device(torch.log, -torch.ones(1), options=options)


def test_popdist_s_options_leave_the_replicas_to_poprun():
    with pytest.raises(RuntimeError, match="Cannot call `replicationFactor`"):
        popdist.poptorch.Options().replicationFactor(2)
