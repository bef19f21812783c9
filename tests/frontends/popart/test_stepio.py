import numpy as np
import pytest

import popart
import popxl
from tests.frontends.popart.sessions import floats, on_device, prepared, run, scaling


def identity(dtype, shape=(2,), **fields):
    builder = popart.Builder()
    y = builder.aiOnnx.identity([builder.addInputTensor(dtype, list(shape), "x")])
    return prepared(builder, [y], **fields), y


def test_the_replica_varies_fastest_and_only_the_element_count_matters():
    builder, y, _ = scaling()
    session = prepared(builder, {y: popart.AnchorReturnType("All"), "x": popart.AnchorReturnType("Sum")}, 3, replicas=2)
    anchors = run(session, x=np.arange(12, dtype=np.float32), w=floats(9, 9))
    assert anchors[y].tolist() == [[[0, 2], [2, 6]], [[4, 10], [6, 14]], [[8, 18], [10, 22]]]
    assert anchors["x"].tolist() == [[12, 15], [18, 21]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": floats(1, 2, 3)}, "Unexpected number of input elements for Tensor x. Expected 2, but received 3"),
        ({}, "No tensor x provided in PyStepIO's inputs"),
        ({"x": floats(1, 2), "z": floats(1)}, "'z' has been provided .* not an input"),
        ({"x": np.ones(2)}, "No numpy type float64 registered"),
        ({"x": np.ones(2, np.float16)}, "Type discrepancy for tensor x"),
        ({"x": floats(1, 2, 3, 4)[::2]}, "PyStepIO is unable to use the numpy input array"),
    ],
)
def test_unusable_inputs_are_refused(inputs, message):
    with pytest.raises(popart.popart_exception, match=message):
        run(identity("FLOAT")[0], **inputs)


@pytest.mark.parametrize("size", [2, 6])
def test_a_short_or_a_long_batch_is_refused_on_every_run(size):
    session, _ = identity("FLOAT", batches=2)
    run(session, x=np.zeros(4, np.float32))
    with pytest.raises(popart.popart_exception, match=f"Expected 4, but received {size}"):
        run(session, x=np.zeros(size, np.float32))
    with pytest.raises(popart.popart_exception, match="input callback must return"):
        session.run(popart.PyStepIOCallback(lambda *_: np.zeros(size // 2, np.float32), len, len, len))


def test_unusable_outputs_are_refused():
    session, y = identity("FLOAT")
    with pytest.raises(popart.popart_exception, match="cannot be written to"):
        popart.PyStepIO({}, {y: np.broadcast_to(floats(0, 0), 2)})
    with pytest.raises(popart.popart_exception, match="PyStepIO's outputs"):
        session.run(popart.PyStepIO({"x": floats(1, 2)}, {}))
    with pytest.raises(TypeError, match="PyStepIO"):
        session.run({"x": floats(1, 2)})
    with pytest.raises(popart.popart_exception, match="No program with handle 'other'"):
        session.run("other", popart.PyStepIO({}, {}))


def test_int64_is_narrowed_with_one_warning(caplog):
    session, y = identity("INT32")
    for _ in range(2):
        result = run(session, x=np.array([5, -6]))[y]
    assert (result.dtype, result.tolist()) == (np.int32, [5, -6])
    assert caplog.text.count("from int64 to int32") == 1


def test_float8_travels_as_bytes():
    session, y = identity("FLOAT8_143")
    result = run(session, x=np.array([0x3C, 0x80], np.uint8))[y]
    assert (result.dtype, result.tolist()) == (np.uint8, [0x3C, 0x80])


def test_arrays_are_used_in_place():
    session, y = identity("FLOAT")
    x, anchors = floats(1, 2), session.initAnchorArrays()
    stepio = popart.PyStepIO({"x": x}, anchors)
    x += 1
    session.run(stepio, "a name for profiles")
    assert anchors[y].tolist() == [2, 3]


def test_an_anchor_too_large_for_the_host_is_refused():
    with pytest.raises(popart.popart_exception, match="GiB of memory"):
        identity("FLOAT", [1000, 1000], batches=10**9)[0].initAnchorArrays()


def test_without_asserts_arrays_are_rings():
    session, y = identity("FLOAT", [], batches=2)
    out = np.zeros(5, np.float32)
    stepio = popart.PyStepIO({"x": floats(1, 2, 3)}, {y: out})
    stepio.enableRuntimeAsserts(False)
    for _ in range(2):
        session.run(stepio)
    assert out.tolist() == [1, 2, 3, 1, 0]
    session.run(stepio)
    assert out.tolist() == [3, 2, 3, 1, 2]


def run_with_callbacks(declines=False, **fields):
    """Return the calls in order: g for a fetch, p for a prefetch, o for an output, and a dot for each completion."""
    session, _ = identity("FLOAT", [1], **fields)
    calls, numbers, outputs = [], iter(range(100)), []

    def give(name, prefetch):
        calls.append("p" if prefetch else "g")
        return None if prefetch and declines else floats(next(numbers))

    def take(name):
        calls.append("o")
        outputs.append(floats(-1))
        return outputs[-1]

    session.run(popart.PyStepIOCallback(give, lambda name: calls.append("."), take, lambda name: calls.append(".")))
    assert np.concatenate(outputs).tolist() == list(range(fields["batches"] * fields.get("replicas", 1)))
    return "".join(calls)


def test_callbacks_come_in_order():
    assert run_with_callbacks(batches=2, replicas=2, enablePrefetchDatastreams=False) == "g.g.o.o.g.g.o.o."
    assert run_with_callbacks(batches=2, device=popart.DeviceManager().createCpuDevice()) == "g.o.g.o."


def test_an_ipu_prefetches():
    assert run_with_callbacks(batches=3) == "g.p.o.p.o.o."
    assert run_with_callbacks(batches=3, bufferingDepthMap={"x": 2}) == "g.p.p.o.o.o."
    assert run_with_callbacks(batches=2, declines=True) == "g.po.g.o."


@pytest.mark.parametrize(("data", "message"), [(None, "only when `prefetch`"), (floats(1), r"array of float32\[2\]")])
def test_a_callback_must_deliver(data, message):
    with pytest.raises(popart.popart_runtime_error, match=message):
        identity("FLOAT")[0].run(popart.PyStepIOCallback(lambda *_: data, print, print, print))


@pytest.mark.parametrize(
    ("mode", "mean", "deviation"), [("Zeros", 0, 0), ("RandomNormal", 0, 1), ("RandomUniform", 0.5, 0.289)]
)
def test_synthetic_data_replaces_the_step_io(mode, mean, deviation):
    builder = popart.Builder()
    w = builder.addInitializedInputTensor(np.zeros(10_000, np.float32), "w")
    y = builder.aiOnnx.mul([builder.addInputTensor("FLOAT", [10_000], "x"), w])
    loss = builder.aiGraphcore.identityloss([y], reduction=popart.ReductionType.Sum)
    session = prepared(builder, ["x"], loss=loss, syntheticDataMode=popart.SyntheticDataMode[mode])
    assert not run(session)["x"].any()
    minus_x = np.array(on_device(session))
    assert (-minus_x.mean(), minus_x.std()) == pytest.approx((mean, deviation), abs=0.03)


@pytest.mark.parametrize(
    ("dtype", "values"), [("UINT8", range(256)), ("INT8", range(-127, 128)), ("INT32", range(2)), ("BOOL", range(2))]
)
def test_synthetic_bytes_take_every_value_and_labels_only_two(dtype, values):
    builder = popart.Builder()
    w = builder.addInitializedInputTensor(np.zeros(512, np.float32), "w")
    y = builder.aiOnnx.mul([builder.aiOnnx.cast([builder.addInputTensor(dtype, [512], "x")], "FLOAT"), w])
    loss = builder.aiGraphcore.identityloss([y], reduction=popart.ReductionType.Sum)
    session = prepared(builder, [loss], loss=loss, syntheticDataMode=popart.SyntheticDataMode.RandomUniform)
    run(session)
    assert {-x for x in on_device(session)} == set(values)


@pytest.mark.parametrize(("dtype", "value"), [("INT32", np.int64(-(2**31) - 1)), ("UINT32", np.uint64(2**32))])
def test_an_integer_that_would_wrap_round_is_refused(dtype, value):
    session, _ = identity(dtype)
    x = np.array([0, value], value.dtype)
    for stepio in (
        popart.PyStepIO({"x": x}, session.initAnchorArrays()),
        popart.PyStepIOCallback(lambda *_: x, len, len, len),
    ):
        with pytest.raises(popart.popart_exception, match=f"input 'x' holds {value}"):
            session.run(stepio)


def test_a_popxl_session_with_synthetic_data_needs_no_inputs():
    ir = popxl.Ir()
    ir._pb_ir.getSessionOptions().syntheticDataMode = popart.SyntheticDataMode.RandomUniform
    with ir.main_graph:
        w = popxl.variable(np.zeros(10_000, np.float32))
        popxl.ops.var_updates.copy_var_update_(w, popxl.ops.host_load(popxl.h2d_stream(w.shape, w.dtype)))
    with popxl.Session(ir) as session:
        session.run()
        assert session.get_tensor_data(w).mean() == pytest.approx(0.5, abs=0.03)
