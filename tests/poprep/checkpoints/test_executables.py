"""The sixteen behaviours that PopART specifies for serialised executables, in its order."""

import dataclasses
import shutil

import numpy as np
import pytest

import popart
import poprep
from poprep.session.executable_file import read_executable
from tests.frontends.popart.sessions import options, staged
from tests.poprep.checkpoints.sessions import adam, as_bytes, mlp, on_device, ready, steps
from tests.poprep.checkpoints.sessions import make as make_session
from tests.poprep.compiler.training.sessions import sharded

SEED = "randomSeed___fromHost"
ACCUMULATING = {"enableGradientAccumulation": True, "accumulationFactor": 10}


def sgd(rate=0.01, **values):
    return popart.SGD({"defaultLearningRate": (rate, False), **values})


def adamax():
    values = {f"default{key}": (0.1, False) for key in ("LearningRate", "WeightDecay", "Beta1", "Beta2", "Eps")}
    return popart.Adam(values, popart.AdamMode.AdaMax, popart.WeightDecayMode.L2Regularization)


def make(model=None, optimizer=sgd, **arguments):
    return make_session(model or mlp(dropout=False), optimizer, **arguments)


@pytest.fixture
def cache(tmp_path):
    return {"enableEngineCaching": True, "cachePath": tmp_path / "cache"}


def flags(session):
    info = poprep.executable_info(session)
    return info.hit, info.deserialized


def master(session):
    return as_bytes(session._core.host)


def stored(path):
    return as_bytes(read_executable(path).variables)


def cached(session):
    return stored(poprep.executable_info(session).path)


def assert_describes(executable, session):
    ours, theirs = session.getIr(), executable.program
    assert (theirs.variables, theirs.streams, theirs.buffers) == (ours.variables, ours.streams, ours.buffers)
    assert executable.hash == executable.identity.hash == poprep.executable_info(session).hash
    assert as_bytes(executable.variables) == master(session)
    anchors = {anchor["name"]: (anchor["dtype"], tuple(anchor["shape"])) for anchor in executable.metadata["anchors"]}
    assert {name: anchors[name] for name in master(session)} == {name: x[:2] for name, x in master(session).items()}


def phased(**fields):
    """Two replicas and two phases, with the weights sharded on chip."""
    builder = popart.Builder()
    h = builder.addInputTensor("FLOAT", [4, 4], "x")
    for phase in range(2):
        weight = builder.addInitializedInputTensor(np.eye(4, dtype=np.float32) + phase, f"w{phase}")
        with builder.executionPhase(phase), builder.virtualGraph(phase):
            h = builder.aiOnnx.matmul([h, weight])
            h = builder.aiGraphcore.l1loss([h], 1.0) if phase else h
    settings = options(2, virtualGraphMode=popart.VirtualGraphMode.ExecutionPhases, **fields)
    settings.executionPhaseSettings.phases = 2
    settings.weightTensorLocationSettings = sharded()
    device = popart.DeviceManager().acquireAvailableDevice(4, connectionType=popart.DeviceConnectionType.OnDemand)
    return popart.TrainingSession(
        builder.getModelProto(), popart.DataFlow(1, [h]), h, sgd(), device, userOptions=settings
    )


def test_serialize_deserialize(tmp_path):
    session = make(compileEngine=False, engineOptions={"opt.enableInlining": "false"})
    session.prepareDevice()
    session.saveExecutable(tmp_path / "executable.popef")
    executable = read_executable(tmp_path / "executable.popef")
    assert not executable.program.entries
    assert_describes(executable, session)
    assert set(executable.variables) == {
        "w1",
        "w2",
        "scaledLearningRate0___default___FLOAT",
        "weightDecayScaleFactor0___default___FLOAT",
    }
    expected = {"replication_factor": 1, "ipus": 1, "processes": 1, "device_iterations": 1, "ipu_version": 2}
    expected |= {"is_pod": False, "is_inference": False, "seed_handle": ""}
    assert executable.metadata.items() >= (expected | {"engine_options": {"opt.enableInlining": "false"}}).items()


def test_serialize_deserialize_adam(tmp_path):
    session = make(optimizer=adamax, batches=3, compileEngine=False, **ACCUMULATING)
    session.prepareDevice()
    session.saveExecutable(tmp_path)
    executable = read_executable(tmp_path / "executable.popef")
    assert_describes(executable, session)
    assert {"Accl1___w1", "Accl2___w2", "Accum___w1", "adamBeta1___default___FLOAT"} <= set(executable.variables)
    assert executable.metadata["device_iterations"] == 30


def test_serialize_deserialize_adam_pre_prepared_ir(tmp_path):
    saved = ready(make(optimizer=adamax, **ACCUMULATING))
    steps(saved, 0, 2)
    saved.saveExecutable(tmp_path, saveVariables=False)
    saved.saveVariables(tmp_path)
    variables = read_executable(tmp_path / "variables.popef")
    assert (stored(tmp_path / "executable.popef"), variables.program, variables.metadata) == ({}, None, None)
    assert_describes(read_executable(tmp_path), saved)
    session = ready(make(optimizer=adamax, **ACCUMULATING))
    initial = master(session)
    session.loadExecutable(tmp_path)
    assert master(session) == master(saved) | {name: initial[name] for name in ("w1", "w2")}
    assert session._core.host["Step___w1"] == 2


def test_serialize_deserialize_adam_pre_prepared_ir_different_optimizer_state(tmp_path):
    make(optimizer=adamax, **ACCUMULATING).compileAndExport(tmp_path)
    session = ready(make(**ACCUMULATING))
    with pytest.raises(popart.popart_exception, match=r"These differ: the optimizer\."):
        session.loadExecutable(tmp_path)
    assert flags(session) == (False, False)


def test_serialize_deserialize_collective_balanced_host_rearrangements(tmp_path):
    session = phased()
    session.compileAndExport(tmp_path)
    executable = read_executable(tmp_path)
    assert_describes(executable, session)
    weight = executable.program.variables["w0"]
    assert (weight.sharded, weight.shards, weight.type.shape, weight.whole_shape) == (True, 2, (8,), (4, 4))
    assert executable.program.execution == session.getIr().execution


def test_session_run_from_serialized_exe_using_save_load_functionality(tmp_path):
    first, second = make(), make()
    first.compileAndExport(tmp_path / "new" / "model.popef")
    second.loadExecutable(tmp_path / "new" / "model.popef")
    assert (flags(first), flags(second)) == ((False, False), (False, True))
    assert poprep.executable_info(first).hash == poprep.executable_info(second).hash
    assert steps(ready(first), 0, 3) == steps(ready(second), 0, 3)
    assert on_device(first) == on_device(second)


def test_session_run_from_serialized_exe_using_cache(cache):
    first = ready(make(**cache))
    info = poprep.executable_info(first)
    assert list(cache["cachePath"].iterdir()) == [info.path] == [cache["cachePath"] / f"{info.hash}.popef"]
    written = info.path.stat()
    second = ready(make(**cache))
    assert poprep.executable_info(second) == dataclasses.replace(info, hit=True, deserialized=True)
    assert (flags(first), info.path.stat().st_ino) == ((False, False), written.st_ino)
    assert steps(first, 0, 3) == steps(second, 0, 3)
    assert on_device(first) == on_device(second)


def test_session_run_on_ipu_from_offlineipu_serialized_exe(cache):
    offline = make(device=popart.DeviceManager().createOfflineIPUDevice({}), **cache)
    offline.prepareDevice(False)
    with pytest.raises(popart.popart_exception, match="Offline IPU device is not configured for execution"):
        steps(offline, 0, 1)
    *_, one, other = popart.DeviceManager().enumerateDevices()
    session = ready(make(device=other, **cache))
    assert flags(session) == (True, True)
    assert steps(session, 0, 2) == steps(ready(make(device=one)), 0, 2)


def test_serialize_deserialize_collective_balanced_host_rearrangements_session_run(cache):
    results = []
    for hit in (False, True):
        session = ready(phased(**cache))
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO({"x": np.linspace(-1, 1, 32, dtype=np.float32)}, anchors))
        session.weightsToHost()
        assert (flags(session), master(session)) == ((hit, hit), cached(session))
        assert staged(session, "w0") != session._core.host["w0"].tolist()
        results.append((as_bytes(anchors), staged(session, "w0"), staged(session, "w1")))
    assert results[0] == results[1]


def test_session_run_from_serialized_exe_inference(cache):
    builder, results = popart.Builder(), []
    a, b = (builder.addInitializedInputTensor(np.full((2, 2), x, np.float32), name) for name, x in zip("ab", (2, 3)))
    model = builder.aiOnnx.matmul([a, b])
    for hit in (False, True):
        session = ready(make((builder.getModelProto(), model), None, **cache))
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO({}, anchors))
        session.weightsToHost()
        assert (flags(session), staged(session, "a")) == ((hit, hit), [[-7, -7]] * 2)
        results.append(anchors[model].tolist())
    assert results == [[[12, 12]] * 2] * 2
    assert read_executable(poprep.executable_info(session).path).metadata["is_inference"]


def test_reserialization_to_the_same_file(cache):
    expected = steps(ready(make(**cache)), 0, 2)
    session = ready(make(**cache))
    session.saveExecutable(poprep.executable_info(session).path)
    again = ready(make(**cache))
    assert flags(session) == flags(again) == (True, True)
    assert steps(session, 0, 2) == steps(again, 0, 2) == expected


def test_session_run_from_serialized_exe_random_seed(cache):
    first = ready(make(enableStochasticRounding=True), seed=42)
    initial = master(first)["w1"]
    steps(first, 0, 1)
    first.saveExecutable(cache["cachePath"] / "any name")
    assert initial != master(first)["w1"] == on_device(first)["w1"] == stored(cache["cachePath"] / "any name")["w1"]
    assert read_executable(cache["cachePath"] / "any name").metadata["seed_handle"] == SEED
    second = ready(make(enableStochasticRounding=True, **cache), seed=None)
    assert (flags(second), second.getRandomSeed(), master(second)["w1"]) == ((True, True), 42, initial)
    assert poprep.executable_info(second).path.name == "any name"
    second.setRandomSeed(43)
    assert second._core.host[SEED].tolist() == [43, 0]


def test_session_run_from_serialized_exe_reset_host_weights(cache, tmp_path):
    cache["cachePath"].mkdir()
    (cache["cachePath"] / "junk").write_text("junk")
    initial = master(ready(make(**cache)))
    session = ready(make(**cache))
    steps(session, 0, 1)
    session.saveVariables(tmp_path / "trained")
    assert flags(session) == (True, True)
    assert stored(tmp_path / "trained") == master(session) != cached(session) == initial
    session.resetHostWeights(mlp(dropout=False)[0])
    session.weightsFromHost()
    assert master(session) == initial
    assert on_device(session)["w1"] == initial["w1"]


def test_session_run_from_serialized_exe_checkpoint(cache, tmp_path):
    first = ready(make(optimizer=adam, **cache))
    steps(first, 0, 2)
    first.modelToHost(tmp_path / "model.onnx")
    assert master(first).items() >= on_device(first).items()
    shutil.rmtree(cache["cachePath"])
    first.saveExecutable(f"{cache['cachePath']}/")
    second = ready(make((tmp_path / "model.onnx", mlp(dropout=False)[1]), adam, **cache))
    info = poprep.executable_info(second)
    assert (info.hit, info.hash, info.path.name) == (True, poprep.executable_info(first).hash, "executable.popef")
    assert master(second) == cached(second) == master(first)
    assert steps(second, 2, 2) == steps(first, 2, 2)


def test_session_run_from_serialized_exe_update_optimizer(cache, tmp_path):
    ready(make(optimizer=sgd(defaultMomentum=(0.9, False)), **cache))
    session = ready(make(optimizer=sgd(0.125, defaultMomentum=(0.75, False)), **cache))

    def hyperparameters():
        session.saveVariables(tmp_path)
        values = read_executable(tmp_path / "variables.popef").variables
        return [x.item() for word in ("learning", "momentum") for name, x in values.items() if word in name.lower()]

    assert (flags(session), hyperparameters()) == ((True, True), [0.125, 0.75])
    session.updateOptimizerFromHost(sgd(0.5, defaultMomentum=(0.25, False)))
    assert hyperparameters() == [0.5, 0.25]


def test_optimizer_hash():
    def specific(values):
        optimizer = sgd(defaultMomentum=(0.9, False))
        optimizer.insertSpecific("w1", values)
        return optimizer

    def free(kind, rate=0.1, **arguments):
        return kind({"defaultLearningRate": (rate, False), "lossScaling": (10 * rate, False)}, **arguments)

    half, l2 = popart.DataType.FLOAT16, popart.WeightDecayMode.L2Regularization
    classes = [
        [sgd(0.01, defaultMomentum=(0.9, False)), sgd(0.02, defaultMomentum=(0.0, False))],
        [sgd(), sgd(defaultMomentum=(0.0, True))],
        [sgd(defaultMomentum=(0.9, True))],
        [sgd(defaultMomentum=(0.9, False), defaultDampening=(0.2, True))],
        [specific({"momentum": (0.1, False)}), specific({"momentum": (0.2, False)})],
        [specific({"learningRate": (0.1, True)})],
        [free(popart.Adam), free(popart.Adam, 0.2)],
        [popart.Adam({"defaultLearningRate": (0.1, True), "lossScaling": (1, False)})],
        [free(popart.Adam, accum_type=half)],
        [free(popart.Adam, weight_decay_mode=l2)],
        [free(popart.Adam, mode=popart.AdamMode.AdaMax)],
        [free(popart.Adam, scaled_optimizer_state=True)],
        [free(popart.Adam, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(1.0)])],
        [free(popart.Adaptive), free(popart.Adaptive, 0.2)],
        [free(popart.Adaptive, mode=popart.AdaptiveMode.AdaGrad)],
        [free(popart.Adaptive, weight_decay_mode=l2)],
        [free(popart.Adaptive, accl2_type=half)],
    ]
    hashes = [{poprep.executable_info(make(optimizer=x)).hash for x in alike} for alike in classes]
    assert [len(alike) for alike in hashes] == [1] * len(classes)
    assert len(set().union(*hashes)) == len(classes)
