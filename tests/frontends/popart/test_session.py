import json

import numpy as np
import pytest

import popart
from tests.frontends.popart.sessions import floats, ipus, on_device, options, prepared, run, scaling, staged

X = floats(10, 20)


def training(**arguments):
    builder, y, loss = scaling()
    return prepared(builder, [y], loss=loss, **arguments)


def test_weights_to_host_leaves_the_master_alone():
    session = training()
    run(session, x=X)
    assert staged(session) == [0, 0]
    assert on_device(session) == [-9, -18]
    session.weightsFromHost()
    assert on_device(session) == [1, 2]


def test_without_variable_caching_nothing_rolls_back():
    session = training(enableVariablesCaching=False)
    assert staged(session) == [1, 2]
    run(session, x=X)
    session.weightsToHost()
    session.weightsFromHost()
    assert on_device(session) == [-9, -18]


def test_written_weights_reach_the_device_when_they_are_sent():
    session, new = training(), floats(3, 4)
    session.writeWeights(popart.PyWeightsIO({"w": new, "unknown": X}))
    new[:] = 0
    assert on_device(session) == [1, 2]
    session.weightsFromHost()
    assert on_device(session) == [3, 4]


def test_weights_of_the_wrong_shape_or_type_are_refused():
    session = training()
    for transfer in (session.writeWeights, session.readWeights):
        with pytest.raises(popart.popart_exception, match=r"shape \[3\], but the weight needs \[2\]"):
            transfer(popart.PyWeightsIO({"w": floats(1, 2, 3)}))
        with pytest.raises(popart.popart_exception, match="Type discrepancy"):
            transfer(popart.PyWeightsIO({"w": np.ones(2, np.int32)}))


def test_a_reset_needs_a_new_transfer():
    session = training()
    session.resetHostWeights(scaling((5, 6))[0].getModelProto())
    with pytest.raises(popart.popart_exception, match="Must call weightsFromHost before run"):
        run(session, x=X)
    session.weightsFromHost()
    assert on_device(session) == [5, 6]


def test_a_reset_that_fails_changes_nothing():
    session, (extra, _, _), other = training(), scaling((5, 6)), popart.Builder()
    extra.addInitializedInputTensor(X, "z")
    other.addInitializedInputTensor(floats(1), "w")
    with pytest.raises(popart.popart_exception, match="resetWeights, no tensor 'z'"):
        session.resetHostWeights(extra.getModelProto())
    with pytest.raises(popart.popart_exception, match="non matching tensor info"):
        session.resetHostWeights(other.getModelProto())
    session.weightsFromHost()
    assert on_device(session) == [1, 2]
    session.resetHostWeights(extra.getModelProto(), ignoreWeightsInModelWithoutCorrespondingHostWeight=True)
    session.weightsFromHost()
    assert on_device(session) == [5, 6]


def test_constant_weights_cannot_change():
    builder, y, _ = scaling()
    session = prepared(builder, [y])
    assert on_device(session) == [-7, -7]
    with pytest.raises(popart.popart_exception, match="Cannot call writeWeights when constantWeights is set"):
        session.writeWeights(popart.PyWeightsIO({"w": X}))
    with pytest.raises(popart.popart_exception, match="Cannot call resetHostWeights when constantWeights is set"):
        session.resetHostWeights(builder.getModelProto())


def test_an_inference_session_needs_no_transfer_and_tracks_its_sync():
    builder, y, _ = scaling()
    flow, settings = popart.DataFlow(1, [y]), options(constantWeights=False)
    session = popart.InferenceSession(builder.getModelProto(), flow, ipus(), userOptions=settings)
    with pytest.raises(popart.popart_exception, match=r"prepare\(\) must be called before"):
        run(session, x=X)
    session.prepareDevice(False)
    assert run(session, x=X)[y].tolist() == [10, 40]
    assert not session.areHostWeightsInSync()
    session.copyDeviceWeightsToHost()
    assert session.areHostWeightsInSync()
    session.markHostWeightsOutOfSync()
    assert not session.areHostWeightsInSync()
    session.markHostWeightsInSync()
    assert session.areHostWeightsInSync()


def test_a_new_optimizer_takes_effect_at_once():
    session = training(optimizer=popart.SGD({"defaultLearningRate": (1.0, False)}))
    run(session, x=X)
    session.updateOptimizerFromHost(popart.SGD({"defaultLearningRate": (0.5, False)}))
    run(session, x=X)
    assert on_device(session) == [-14, -28]
    with pytest.raises(popart.popart_exception, match="not a valid replacement"):
        session.updateOptimizerFromHost(popart.ConstSGD(0.5))


def test_sessions_share_a_device(caplog):
    device = ipus()
    first, second = training(device=device), training(device=device)
    caplog.set_level("INFO", "popart")
    for session in (first, first, second):
        run(session, x=X)
    assert caplog.text.count("Engine loaded") == 2
    assert (on_device(first), on_device(second)) == ([-19, -38], [-9, -18])


def test_a_session_keeps_its_own_copy_of_its_arguments():
    builder, y, _ = scaling()
    flow, settings = popart.DataFlow(3, [y]), options(2)
    session = popart.InferenceSession(builder.getModelProto(), flow, ipus(2), userOptions=settings)
    flow.setBatchesPerStep(5)
    settings.replicatedGraphCount = 4
    assert (session.dataFlow.batchesPerStep(), session.replicationFactor, session.accumulationFactor) == (3, 2, 1)


def test_a_session_describes_its_tensors():
    builder, y, loss = scaling()
    session = prepared(builder, [loss], loss=loss)
    assert {"x", "w", loss} <= session.getTensorIds()
    assert session.getInfo("w") == popart.TensorInfo("FLOAT", [2])
    assert session.getIr().variables["w"].whole_shape == (2,)
    assert "Mul" in {
        op["type"] for op in json.loads(session._serializeIr(popart.IrSerializationFormat.JSON))["maingraph"]
    }
    assert y in prepared(builder, [y]).getAllTensorIds()
    with pytest.raises(popart.popart_exception, match="'nothing'"):
        session.getInfo("nothing")


def test_what_only_poplar_has_is_refused():
    session = training(instrumentWithHardwareCycleCounter=True)
    for method in (session.getReport, session.getSerializedGraph, session.getCycleCount):
        with pytest.raises(popart.popart_exception, match="poprep does not simulate"):
            method()
    with pytest.raises(popart.popart_exception, match="Use PyStepIOCallback"):
        session.connectStreamToCallback("h2d_x", print, 0)
    with pytest.raises(popart.popart_exception, match=r"popxl\.Session"):
        popart.InferenceSession.fromIr(None, ipus())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"replicatedGraphCount": 2}, "enableReplicatedGraphs is false"),
        ({"partialsTypeMatMuls": "double"}, "Bad partialsTypeMatMuls 'double'"),
        ({"bufferingDepthMap": {"x": 0}}, "buffering depth of 0 for 'x'"),
        ({"compileEngine": False}, "no compiled engine"),
    ],
)
def test_contradictory_options_are_refused(fields, message):
    with pytest.raises(popart.popart_exception, match=message):
        training(**fields)


def test_engine_options_are_accepted_if_they_only_tune():
    assert on_device(training(engineOptions={"opt.internalExchangeOptimisationTarget": "memory"})) == [1, 2]
    with pytest.raises(popart.poplar_exception, match=r"Unrecognised option 'optimise'$"):
        training(engineOptions={"optimise": "yes"})


def test_excluded_patterns_must_exist():
    builder, y, _ = scaling()
    builder.excludePatterns(y, ["InPlace", "OutOfPlace"])
    with pytest.raises(popart.popart_exception, match="Invalid pattern name 'OutOfPlace'"):
        prepared(builder, [y])


def test_a_device_must_be_large_enough_and_online():
    with pytest.raises(popart.popart_exception, match="2 IPUs, too few for 3 replicas"):
        training(replicas=3, device=ipus(2))
    with pytest.raises(popart.popart_exception, match="load an engine on an offline device"):
        training(device=popart.DeviceManager().createOfflineIPUDevice({}))


def test_a_session_must_compute_something():
    with pytest.raises(popart.popart_exception, match="nothing to compute"):
        prepared(scaling()[0], ["x"])
    with pytest.raises(popart.popart_exception, match="must specify an anchor"):
        prepared(scaling()[0], [])


def test_floating_point_checks_trap_an_overflow():
    builder, y, _ = scaling()
    huge = floats(1, 3e38)
    with pytest.raises(popart.poplar_application_runtime_error):
        run(prepared(builder, [y], enableFloatingPointChecks=True), x=huge)
    assert run(prepared(builder, [y]), x=huge)[y].tolist() == [1, np.inf]


def test_harmless_calls_need_no_prepared_device():
    builder, y, loss = scaling()
    model, flow = builder.getModelProto(), popart.DataFlow(1, [y])
    popart.InferenceSession(model, flow, ipus()).setEngineIsLoaded(True)
    session = popart.TrainingSession(model, flow, loss, popart.SGD({"defaultLearningRate": (1.0, False)}), ipus())
    session.setRandomSeed(1)
    assert session.getRandomSeed() == 0
    session.updateOptimizerFromHost(popart.SGD({"defaultLearningRate": (0.5, False)}))
    session.writeWeights(popart.PyWeightsIO({"w": floats(3, 4)}))
    session.prepareDevice()
    session.weightsFromHost()
    run(session, x=X)
    assert on_device(session) == [-2, -6]


@pytest.mark.parametrize(
    ("replicas", "ipu", "message"), [(2, 0, "1 IPUs, too few for 2 replicas"), (1, 1, "invalid virtual graph 1")]
)
def test_too_small_a_device_is_refused_only_when_it_is_prepared(replicas, ipu, message):
    builder, y, loss = scaling()
    for tensor in (y, loss):
        builder.virtualGraph(tensor, ipu)
    settings = options(replicas, virtualGraphMode=popart.VirtualGraphMode.Manual)
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [y]), ipus(), userOptions=settings)
    with pytest.raises(popart.popart_exception, match=message):
        session.prepareDevice()


def test_loading_an_executable_keeps_the_weights_written_to_the_host(tmp_path):
    session = training()
    session.saveExecutable(tmp_path / "saved.popef")
    session.writeWeights(popart.PyWeightsIO({"w": floats(3, 4)}))
    session.loadExecutable(tmp_path / "saved.popef")
    session.weightsFromHost()
    assert on_device(session) == [3, 4]
    assert session.getInfo("w").shape() == [2]


def test_the_gradient_of_a_constant_can_be_anchored():
    builder = popart.Builder()
    c = builder.aiOnnx.constant(floats(3, 4))
    y = builder.aiOnnx.mul([c, builder.addInitializedInputTensor(floats(1, 2), "w")])
    loss = builder.aiGraphcore.identityloss([y], reduction=popart.ReductionType.Sum)
    gradient = popart.reservedGradientPrefix() + c
    assert run(prepared(builder, [gradient], loss=loss))[gradient].tolist() == [1, 2]


def test_a_clip_group_may_name_a_frozen_weight():
    builder, y, _ = scaling()
    y = builder.aiOnnx.mul([y, builder.addInitializedInputTensor(floats(1, 1), "frozen")])
    builder.freezeInitializers(["frozen"])
    loss = builder.aiGraphcore.identityloss([y], reduction=popart.ReductionType.Sum)
    optimizer = popart.ConstSGD(1.0, clip_norm_settings=[popart.ClipNormSettings(["w", "frozen"], 2.5)])
    session = prepared(builder, [loss], loss=loss, optimizer=optimizer)
    run(session, x=floats(3, 4))
    assert on_device(session) == [-0.5, 0]


def test_the_environment_dumps_the_program_and_is_told_that_no_dot_file_is_written(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("POPART_IR_DUMP", str(tmp_path / "ir.json"))
    monkeypatch.setenv("POPART_DOT_CHECKS", "FINAL")
    training()
    assert "Mul" in {op["type"] for op in json.loads((tmp_path / "ir.json").read_text())["maingraph"]}
    assert "dotChecks asks for files" in caplog.text
