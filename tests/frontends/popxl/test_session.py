import numpy as np
import pytest

import popart
import poprep
import popxl
from poprep.testing import run_on_ranks
from popxl import ops
from tests.frontends.popxl.programs import per_replica, store

REPLICAS = 2


@pytest.fixture
def counter(ir):
    """A variable that each run adds 1 to."""
    variable = popxl.variable([0, 0], name="count")
    ops.add_(variable, popxl.constant(1))
    return variable


@pytest.fixture
def echo(ir):
    """Streams that three transfers pass through."""
    source, sink = popxl.h2d_stream((2,), popxl.float32, "in"), popxl.d2h_stream((2,), popxl.float32, "out")
    ops.repeat(ir.create_graph(lambda: ops.host_store(sink, ops.host_load(source) * 2)), 3)
    ir.num_host_transfers = 3
    return source, sink


def test_streams_are_transfers_by_replicas(ir, echo):
    source, sink = echo
    assert (ir.get_all_h2d_streams(), ir.get_all_d2h_streams(), ir.instance_replication_factor) == ({source}, {sink}, 2)
    assert (source.tensor_id, source.spec.shape, str(sink)) == (
        "in",
        (2,),
        "DeviceToHostStream[out popxl.dtypes.float32 (2,)]",
    )
    data = np.arange(12.0).reshape(3, 2, 2)
    with popxl.Session(ir, "ipu_model") as session:
        assert (session.ir, session.expected_inputs()) == (ir, [source])
        for given in (data, data.tolist(), np.asfortranarray(data, np.float32), data[..., None]):
            np.testing.assert_array_equal(session.run({source: given})[sink], np.float32(2 * data), strict=True)
        outputs = {sink: session.create_host_outputs()[sink][::-1]}
        session.run_with_outputs({source: data}, outputs)
    np.testing.assert_array_equal(outputs[sink], 2 * data)


def test_wrong_stream_data_is_refused(ir, echo):
    source, sink = echo
    good = np.zeros((3, 2, 2))
    with popxl.Session(ir) as session:
        with pytest.raises(ValueError, match=r"Unexpected: \[DeviceToHost.*Missing: \[HostToDevice"):
            session.run({sink: good})
        with pytest.raises(ValueError, match=r"shape \(4, 2, 2\), but needs \(3, 2, 2\)"):
            session.run({source: np.zeros((4, 2, 2))})
        with pytest.raises(ValueError, match=r"shape \(2, 3, 2\), but needs \(3, 2, 2\)"):
            session.run({source: good.swapaxes(0, 1)})
        with pytest.raises(popart.popart_exception, match="carries float32, but the array is float64"):
            session.run({source: good}, downcast_inputs=False)
        with pytest.raises(ValueError, match="Missing outputs"):
            session.run_with_outputs({source: good}, {})
    with pytest.raises(ValueError, match=r"The shape of .* does not match"):
        ops.host_store(sink, popxl.constant(1.0))
    with pytest.raises(TypeError, match="Expected a HostToDeviceStream"):
        ops.host_load(sink)


def test_float8_crosses_the_host_boundary_as_bytes(ir):
    variable = popxl.variable([1.5], popxl.float8_143, log2_scale=-1)
    source = popxl.h2d_stream((1,), popxl.float8_143)
    sink = store(variable)
    ops.var_updates.copy_var_update_(variable, ops.host_load(source))
    with popxl.Session(ir) as session:
        assert session.run({source: np.uint8([[0x41], [0x42]])})[sink].tobytes() == b"\x3c\x3c"
    data = session.get_tensor_data(variable)
    assert (data.dtype, data.tobytes()) == (popxl.dtypes.np_dtype_float8_143, b"\x41")


def test_only_the_outermost_context_moves_weights(ir, counter):
    session = popxl.Session(ir, "ipu_hw")
    view = session.get_tensor_data(counter)
    for call in (session.run, session.weights_to_host, session.weights_from_host):
        with pytest.raises(ValueError, match="Must be attached"):
            call()
    with session:
        session.run()
        with session:
            session.run()
        assert session.is_attached and view[0] == 0 and not counter.in_sync_with_ipu
        assert session.get_tensor_data(counter) is view and view[0] == 2 and counter.in_sync_with_ipu
        session.run()
        session.weights_from_host()
        session.run()
    assert not session.is_attached and view[0] == 3


def test_weights_stay_on_the_device_if_asked_or_after_an_exception(ir, counter):
    with popxl.Session(ir, weights_to_host_on_exit=False) as session:
        session.run()
    session.weights_to_host_on_exit = True
    with pytest.raises(KeyError), session:
        session.run()
        raise KeyError
    assert not session.is_attached and session.get_tensor_data(counter)[0] == 0


def test_a_device_that_the_user_attached_stays_attached(ir, counter):
    with popart.DeviceManager().acquireAvailableDevice(2) as device:
        with popxl.Session(ir, device) as session:
            session.run()
        assert device.isAttached and session.get_tensor_data(counter)[0] == 1
    with pytest.raises(ValueError, match="needs 2 IPUs"):
        popxl.Session(ir, popart.DeviceManager().createIpuModelDevice({"numIPUs": 1}))
    with pytest.raises(ValueError, match="'ipu_hw', 'ipu_model', 'cpu'"):
        popxl.Session(ir, "gpu")


def test_the_device_is_the_least_power_of_two(ir, monkeypatch):
    ops.ipu_copy(popxl.constant(1), 2, 0)
    assert popxl.Session(ir, "ipu_hw")._device.numIpus == 8
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", "ipu21")
    with pytest.raises(popart.popart_exception, match="offline"), popxl.Session(ir, "ipu_hw"):
        pass


def test_a_refused_write_changes_nothing(ir, counter):
    scalar, every = popxl.variable(1.0, popxl.float16), popxl.variable(1, retrieval_mode="all_replicas")
    session = popxl.Session(ir)
    for tensor, data, error in [
        (popxl.constant(1), 1, TypeError),
        (counter, np.zeros(2), TypeError),
        (counter, np.zeros(3, np.int32), ValueError),
        (every, 1, NotImplementedError),
        (popxl.variable(0), 1, ValueError),
    ]:
        with pytest.raises(error):
            session.write_variables_data({scalar: 5, tensor: data})
    assert session.get_tensor_data(scalar) == 1
    session.write_variable_data(scalar, 5)
    assert session.get_tensor_data(scalar) == 5 and session.get_tensor_data(popxl.constant(4)) == 4
    with pytest.raises(TypeError, match="not of type Constant or Variable"):
        session.get_tensor_data(counter + 1)


def test_all_replicas_shows_replicas_that_have_drifted(ir):
    variable = popxl.variable(10, retrieval_mode="all_replicas")
    ops.add_(variable, per_replica([1, 2]))
    with popxl.Session(ir) as session:
        session.run()
    assert session.get_tensor_data(variable).tolist() == [11, 12]


def test_a_memmap_is_the_host_copy(ir, tmp_path):
    file = np.memmap(tmp_path / "w", np.float32, "w+", shape=(3,))
    variable = popxl.variable(file)
    variable += 1
    with popxl.Session(ir) as session:
        session.run()
    assert session.get_tensor_data(ir.main_graph.variables[0]) is file
    assert np.fromfile(tmp_path / "w", np.float32).tolist() == [1, 1, 1]

    popxl.variable(np.memmap(tmp_path / "w", np.float32, "r"), name="locked")
    with popxl.Session(ir) as session:
        session.run()
        with pytest.raises(ValueError, match=r"\['locked'\].*read-only"):
            session.weights_to_host()
    assert file.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("dtype", "order", "asked", "message"),
    [
        ("f4", "C", popxl.float16, "must be None or match"),
        ("f8", "C", None, "downcasting"),
        ("f4", "F", None, "C-ordered"),
    ],
)
def test_a_memmap_that_would_need_a_copy_is_refused(ir, tmp_path, dtype, order, asked, message):
    with pytest.raises(ValueError, match=message):
        popxl.variable(np.memmap(tmp_path / "w", dtype, "w+", shape=(2, 2), order=order), asked)


def test_stochastic_rounding_is_unbiased_seeded_and_equal_on_replicas(ir):
    sink = store(ops.cast(popxl.variable(np.full(4000, 1 + 2**-12)), popxl.float16))
    ir._pb_ir.getSessionOptions().enableStochasticRounding = True
    with popxl.Session(ir, "ipu_hw") as session:
        runs = []
        for seed in (1, 1, 2):
            session._pb_session.setRandomSeed(seed)
            runs.append(session.run()[sink])
    assert 0.2 < np.mean(runs[0] > 1) < 0.3 and (runs[0][0] == runs[0][1]).all()
    assert (runs[0] == runs[1]).all() and (runs[0] != runs[2]).any()
    assert len(ir.main_graph.variables) == 1


def test_an_ir_that_cannot_run_is_refused(ir):
    with pytest.raises(RuntimeError, match="no ops"):
        popxl.Session(ir)
    ops.relu(popxl.variable(1.0, name="w"))
    ir.replication_factor = 4
    with pytest.raises(ValueError, match="'w' was made for 2 replicas, but the Ir now has 4"):
        popxl.Session(ir)


@pytest.mark.parametrize("mapped", [False, True], ids=["array", "memmap"])
def test_an_array_that_is_handed_out_is_never_the_device_s(ir, tmp_path, mapped):
    data = np.memmap(tmp_path / "w", np.float32, "w+", shape=(2,)) if mapped else np.zeros(2, np.float32)
    variable, constant = popxl.variable(data), popxl.constant([1.0, 1.0])
    sink = store(variable + constant)
    with popxl.Session(ir) as session:
        session.get_tensor_data(variable)[...] = 5
        session.run()[sink][...] = 6
        written = np.float32([2, 2])
        assert session.run()[sink].tolist() == [[1, 1]] * 2
        session.write_variable_data(variable, written)
        written[...] = 7
        session.get_tensor_data(constant)[...] = 8
        assert session.run()[sink].tolist() == [[3, 3]] * 2


def test_the_device_reads_a_memmap_in_place_until_it_is_written(ir, tmp_path):
    read, written = (np.memmap(tmp_path / name, np.float32, "w+", shape=(4,)) for name in "ab")
    ops.add_(popxl.variable(written, name="written"), popxl.variable(read, name="read") + 1)
    with popxl.Session(ir) as session:
        session.run()
        engine = session.__poprep_session__().engine
        assert np.shares_memory(engine.read("read").stored, read) and written.tolist() == [0] * 4
    assert written.tolist() == [1] * 4


def train_from_placeholders(overwrite):
    ir = popxl.Ir(2)
    with ir.main_graph:
        w = popxl.variable(np.full(4, poprep.rank() + 5.0), name="w")
        w += 1
    with popxl.Session(ir, "ipu_hw") as session:
        if overwrite:
            session.write_variable_data(w, np.zeros(4, np.float32))
        session.run()
    return session.get_tensor_data(w).tolist()


def test_ranks_compare_weights_at_the_first_run_and_not_on_attaching():
    def program():
        with pytest.raises(Exception, match="variable 'w'"):
            train_from_placeholders(overwrite=False)
        return train_from_placeholders(overwrite=True)

    assert run_on_ranks(program, 2) == [[1] * 4] * 2
