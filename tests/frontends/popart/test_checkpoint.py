import numpy as np
import onnx
import pytest

import popart
import poprep
from poprep.testing import run_on_ranks
from tests.frontends.popart.sessions import floats, on_device, prepared, run, scaling

X = floats(10, 20)


def momentum(builder=None, **arguments):
    own, y, loss = scaling()
    optimizer = popart.SGD({"defaultLearningRate": (1.0, True), "defaultMomentum": (0.5, True)})
    return prepared(builder or own, [y], loss=loss, optimizer=optimizer, **arguments)


def initializers(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in onnx.load(path).graph.initializer}


def test_training_resumes_from_the_file(tmp_path):
    session, path = momentum(), tmp_path / "model.onnx"
    run(session, x=X)
    session.modelToHost(path)
    assert initializers(path) == {"w": [-9, -18], "Accl___w": [5, 10]}
    assert onnx.load(path).graph.initializer[0].float_data == [-9, -18]
    session.weightsFromHost()
    for resumed in (session, momentum(model=path)):
        run(resumed, x=X)
        assert on_device(resumed) == [-24, -48]


def test_optimizer_state_can_be_left_out(tmp_path):
    momentum(disableOptimizerStateTensorStreams=True).modelToHost(tmp_path / "model.onnx")
    assert initializers(tmp_path / "model.onnx") == {"w": [1, 2]}


def test_external_weights_are_rewritten_in_place(tmp_path):
    builder, first, second = scaling()[0], tmp_path / "first.bin", tmp_path / "later" / "second.bin"
    builder.saveInitializersExternally(["w"], str(first))
    session = momentum(builder)
    assert np.fromfile(first, np.float32).tolist() == [1, 2, 0, 0]
    run(session, x=X)
    session.modelToHost(tmp_path / "model.onnx")
    with pytest.raises(popart.popart_exception, match="already exists"):
        session.updateExternallySavedTensorLocations(first, first)
    session.updateExternallySavedTensorLocations(first, second)
    run(session, x=X)
    session.modelToHost(tmp_path / "model.onnx")
    assert np.fromfile(first, np.float32).tolist() == [-9, -18, 5, 10]
    assert np.fromfile(second, np.float32).tolist() == [-24, -48, 7.5, 15]
    assert on_device(momentum(model=tmp_path / "model.onnx"), "Accl___w") == [7.5, 15]


def test_every_state_of_an_external_weight_joins_its_file(tmp_path):
    (builder, y, loss), file = scaling(), tmp_path / "data.bin"
    builder.saveInitializersExternally(["w"], file)
    optimizer = popart.Adaptive({}, popart.AdaptiveMode.CenteredRMSProp, rmsprop_tf_variant=True)
    prepared(builder, [y], loss=loss, optimizer=optimizer)
    assert np.fromfile(file, np.float32).tolist() == [1, 2, 1, 1, 0, 0]


def test_nothing_is_saved_if_a_data_file_has_gone(tmp_path):
    builder = scaling()[0]
    builder.saveInitializersExternally(["w"], str(tmp_path / "data.bin"))
    session = momentum(builder)
    (tmp_path / "data.bin").unlink()
    with pytest.raises(popart.popart_exception, match="Unrecognised file name"):
        session.modelToHost(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_spread_job_saves_once_and_fails_together(tmp_path):
    def job():
        session = momentum(replicas=2)
        run(session, x=floats(1, 2, 3, 4))
        session.modelToHost(tmp_path / "model.onnx")
        with pytest.raises(popart.popart_exception, match="No such file or directory"):
            session.modelToHost(tmp_path / "missing" / "model.onnx")
        with pytest.raises(popart.popart_exception, match="the option outlineThreshold differs"):
            momentum(replicas=2, outlineThreshold=poprep.rank())
        builder, y, loss = scaling((poprep.rank(), 5))
        local = prepared(builder, [y], loss=loss)
        local.broadcastWeights(1)
        local.weightsFromHost()
        return initializers(tmp_path / "model.onnx")["w"], on_device(local)

    assert run_on_ranks(job, 2) == [([-3, -4], [1, 5])] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_numerics_report_compares_updates():
    before, one, other = (scaling(weight)[0].getModelProto() for weight in ((0, 0), (3, 4), (6, 8)))
    report = popart.NumericsReport(before, one, before, other)
    assert report.getRelativeErrors() == {"w": pytest.approx(25 / 50)}
    assert report.report("w").endswith("= 0.5")
    assert report.report("w") in report.fullReport()
