import numpy as np
import onnx
import pytest
from onnx import helper

import popart
from tests.frontends.popart.sessions import ipus, prepared, run, scaling


def noise(count=1, **arguments):
    builder = popart.Builder()
    ids = [builder.aiOnnx.randomuniform([4]) for _ in range(count)]
    return prepared(builder, ids, **arguments), ids


def test_every_op_batch_replica_and_run_has_its_own_numbers():
    session, ids = noise(2, batches=3, replicas=2)
    runs = [run(session) for _ in range(2)]
    assert len({row.tobytes() for anchors in runs for id in ids for row in anchors[id].reshape(6, 4)}) == 24


def test_every_call_and_loop_iteration_has_its_own_numbers():
    builder = popart.Builder()
    callee, body = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    callee.addOutputTensor(callee.aiOnnx.randomuniform([4]))
    calls = [builder.aiGraphcore.call([], 1, callee)[0] for _ in range(2)]
    body.addInputTensor("INT64", [])
    for dtype in ("BOOL", "FLOAT"):
        body.addOutputTensor(body.aiOnnx.identity([body.addInputTensor(dtype, [])]))
    body.addOutputTensor(body.aiOnnx.randomuniform([4]))
    _, loop = builder.aiOnnx.loop([builder.aiOnnx.constant(np.array(x)) for x in (3, True, np.float32(0))], 2, body)
    anchors = run(prepared(builder, [*calls, loop]))
    assert len({row.tobytes() for array in anchors.values() for row in array.reshape(-1, 4)}) == 5


def test_the_engine_option_sets_the_first_seed():
    assert noise(engineOptions={"prng.seed": str(2**40 + 7)})[0].getRandomSeed() == 2**40 + 7
    with pytest.raises(popart.popart_exception, match=r"'prng\.seed' must be a whole number"):
        noise(engineOptions={"prng.seed": "-1"})


@pytest.mark.parametrize("kind", ["Cpu", "IpuModel"])
def test_every_device_rounds_stochastically_and_checks_floats(kind):
    builder, manager = popart.Builder(), popart.DeviceManager()
    y = builder.aiOnnx.add([builder.addInputTensor("FLOAT16", [1000], name) for name in "ab"])
    device = manager.createCpuDevice() if kind == "Cpu" else manager.createIpuModelDevice({})
    session = prepared(builder, [y], device=device, enableStochasticRounding=True, enableFloatingPointChecks=True)
    session.setRandomSeed(0)
    ones = np.ones(1000, np.float16)
    assert (run(session, a=ones, b=ones / 4096)[y] > 1).mean() == pytest.approx(0.25, abs=0.06)
    with pytest.raises(popart.poplar_application_runtime_error, match="Floating-point exception"):
        run(session, a=ones * np.inf, b=ones * -np.inf)
    with pytest.raises(popart.poplar_application_runtime_error, match="Floating-point exception"):
        run(session, a=ones * 60000, b=ones * 60000)


def test_a_seed_replays_and_resumes():
    session, (id,) = noise(batches=3, replicas=2)
    session.setRandomSeed(2**40 + 7)
    first, seed, second = run(session)[id], session.getRandomSeed(), run(session)[id]
    assert seed == 2**40 + 7 + 3 * (2**32 + 2)
    session.setRandomSeed(seed)
    session.weightsFromHost()
    np.testing.assert_array_equal(run(session)[id], second)
    session.setRandomSeed(2**40 + 7)
    np.testing.assert_array_equal(run(session)[id], first)
    session.setEngineIsLoaded(False)
    np.testing.assert_array_equal(run(session)[id], first)
    with pytest.raises(popart.popart_exception, match="between 0 and"):
        session.setRandomSeed(-1)


def test_a_session_without_random_ops_has_no_seed(caplog):
    builder, y, _ = scaling()
    session = prepared(builder, [y])
    session.setRandomSeed(3)
    assert session.getRandomSeed() == 0
    assert "no random behaviour" in caplog.text


def test_samples_have_their_distributions():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16", [40_000], "x")
    normal = builder.aiOnnx.randomnormallike([x], mean=3.0, scale=2.0)
    uniform = builder.aiOnnx.randomuniformlike([x], dtype=onnx.TensorProto.FLOAT, low=-1.0, high=3.0)
    session = prepared(builder, [normal, uniform])
    session.setRandomSeed(0)
    anchors = run(session, x=np.zeros(40_000, np.float16))
    assert (anchors[normal].dtype, anchors[uniform].dtype) == (np.float16, np.float32)
    assert np.quantile(anchors[normal].astype(float), [0.1587, 0.5, 0.9772]) == pytest.approx([1, 3, 7], abs=0.1)
    assert np.quantile(anchors[uniform], [0, 0.25, 1]) == pytest.approx([-1, 0, 3], abs=0.04)


def test_dropout_uses_one_mask_in_both_passes_and_none_in_inference():
    builder, ones = popart.Builder(), np.ones((100, 100), np.float32)
    y, mask = builder.aiOnnx.dropout([builder.addInputTensor("FLOAT", [100, 100], "x")], 2, 0.75)
    rows = builder.aiGraphcore.shapeddropout(["x"], [100, 1], 0.5)
    loss = builder.aiGraphcore.identityloss([y], reduction=popart.ReductionType.Sum)
    session = prepared(builder, [y, mask, rows, "Gradient___x"], loss=loss)
    session.setRandomSeed(0)
    anchors = run(session, x=ones)
    assert anchors[mask].mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(anchors[y], 4 * anchors[mask])
    np.testing.assert_array_equal(anchors["Gradient___x"], anchors[y])
    assert np.unique(anchors[rows], axis=0).tolist() == [[0] * 100, [2] * 100]
    assert all((array == 1).all() for array in run(prepared(builder, [y, mask, rows]), x=ones).values())


@pytest.mark.parametrize(("training_mode", "values"), [(True, [0, 4]), (False, [1])])
def test_dropout_takes_its_settings_as_inputs_from_opset_12(training_mode, values):
    settings = [
        onnx.numpy_helper.from_array(v, n) for n, v in {"r": np.float32(0.75), "t": np.bool_(training_mode)}.items()
    ]
    nodes = [helper.make_node("Dropout", ["x", "r", "t"], ["y"]), helper.make_node("ReduceSum", ["y"], ["loss"])]
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("x", 1, [200])], [], settings)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    session = prepared(None, ["y"], loss="loss", model=model.SerializeToString())
    assert np.unique(run(session, x=np.ones(200, np.float32))["y"]).tolist() == values


def test_stochastic_rounding_is_unbiased_shared_and_restorable():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16", [10_000], "x")
    y = builder.aiOnnx.add([x, builder.aiOnnx.constant(np.array(2**-12, np.float16))])
    session = prepared(builder, [y], replicas=2, enableStochasticRounding=True, enableLoadAndOffloadRNGState=True)
    ones = np.ones((2, 10_000), np.float16)
    session.setRandomSeed(1)
    first, state, second = run(session, x=ones)[y], session.getRNGState(), run(session, x=ones)[y]
    assert np.unique(first).tolist() == [1, 1 + 2**-10]
    assert (first > 1).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(first[0], first[1])
    assert (first != second).any()
    assert len(state) == 2 * 2 * 1472 * 6 * 4
    session.setRNGState(state)
    np.testing.assert_array_equal(run(session, x=ones)[y], second)
    with pytest.raises(popart.popart_exception, match="rngState of size 2"):
        session.setRNGState([1, 2])
    with pytest.raises(popart.popart_exception, match="enableLoadAndOffloadRNGState"):
        prepared(builder, [y], device=ipus()).getRNGState()
