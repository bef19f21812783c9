"""Models that are built for a report alone."""

import sys
import tracemalloc
import types
from functools import partial

import numpy as np
import onnx
import pytest

import popart
import poprep
import popxl
from tests.poprep.compiler.training.sessions import options, sharded
from tests.poprep.reports.sessions import WIDTH, load, mlp, offline, store, weight, xl

SIDE = 2**14
GIB = SIDE * SIDE * 4


def popart_model(width=WIDTH):
    settings = options(4, 2, optimizerStateTensorLocationSettings=sharded())
    return mlp(2, settings, popart.Adam({}), width=width)


def popxl_model(width=WIDTH):
    def build(ir):
        data = np.broadcast_to(np.float64(0), (width, width))
        _, shard = popxl.replica_sharded_variable(data, popxl.float32)
        gathered = popxl.ops.collectives.replicated_all_gather(shard).reshape(data.shape)
        store(load((1, width)) @ popxl.variable(data, popxl.float32) @ gathered)

    return xl(build, replicas=4)


@pytest.mark.parametrize("model", [popart_model, popxl_model])
def test_the_report_is_the_same_as_with_weights(model):
    with poprep.without_weights():
        session = model()
    assert poprep.report(session).to_dict() == poprep.report(model()).to_dict()


@pytest.mark.parametrize("model", [popart_model, popxl_model])
def test_weights_take_no_memory_and_no_file_is_written(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    poprep.report(model())  # Imports would count too.
    tracemalloc.start()
    try:
        with poprep.without_weights():
            report = poprep.report(model(SIDE))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.variable_bytes > GIB
    assert peak < GIB / 50
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_absent", [True, False])
def test_a_model_s_data_file_is_not_needed_and_is_left_alone(is_absent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builder, data = popart.Builder(), tmp_path / "weights.bin"
    w = builder.addInitializedInputTensor(np.ones((WIDTH, WIDTH), np.float32), "w")
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.matmul([builder.addInputTensor("FLOAT", [1, WIDTH]), w])], 1.0)
    builder.saveInitializersExternally([w], data.name)
    builder.saveModelProto("model.onnx")
    if is_absent:
        data.unlink()
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with poprep.without_weights():
        session = popart.TrainingSession("model.onnx", popart.DataFlow(1, [loss]), loss, popart.Adam({}), offline())
    assert poprep.report(session).ipus[0]["peak_by_kind"]["weight"] == WIDTH * WIDTH * 4
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_popxl_session_refuses_to_run_and_to_be_saved(tmp_path):
    with poprep.without_weights():
        session = xl(lambda ir: store(weight()))
    with pytest.raises(popart.popart_exception, match="without_weights"), session:
        session.run()
    with pytest.raises(popart.popart_exception, match="without_weights"):
        poprep.save_checkpoint(session, tmp_path / "a.h5")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "use",
    [
        lambda session, path: session.weightsFromHost(),
        lambda session, path: session.modelToHost(path),
        lambda session, path: session.compileAndExport(path),
        lambda session, path: session.saveVariables(path),
        lambda session, path: poprep.save_checkpoint(session, path),
    ],
)
def test_a_popart_session_refuses_to_run_and_to_be_saved(use, tmp_path):
    with poprep.without_weights():
        session = mlp(device=popart.DeviceManager().acquireAvailableDevice(1))
    with pytest.raises(popart.popart_exception, match="without_weights"):
        session.prepareDevice(), use(session, str(tmp_path / "saved"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_ir_that_was_built_without_weights_cannot_run_after_the_block(is_remote):
    ir, data = popxl.Ir(replication=2), np.ones((2, 4), np.float32)
    with poprep.without_weights(), ir.main_graph:
        store(popxl.replica_sharded_variable(data)[1] if is_remote else popxl.variable(data))
    with pytest.raises(popart.popart_exception, match="without_weights"), popxl.Session(ir, "cpu") as session:
        session.run()


def test_a_model_that_was_built_without_weights_cannot_pass_for_a_whole_one():
    with poprep.without_weights():
        builder = popart.Builder()
        y = builder.aiOnnx.tanh([builder.addInitializedInputTensor(np.ones((WIDTH, WIDTH), np.float32))])
    proto = builder.getModelProto()
    assert len(proto) < 1000 and onnx.load_from_string(proto).graph.initializer[0].dims == [WIDTH, WIDTH]
    with pytest.raises(popart.popart_exception, match="built for a report"):
        popart.InferenceSession(proto, popart.DataFlow(1, [y]), offline())


def test_addons_draws_no_initial_values_in_the_block_and_does_after_it(monkeypatch):
    drawn = []

    def rvs(size):
        drawn.append(size)
        return np.ones(size or ())

    class VariableFactory:
        def __init__(self, data_iter):
            self.draw, self.shape = data_iter, data_iter().shape
            self.dtype, self.meta_shape = popxl.float16, None
            self.replica_grouping = types.SimpleNamespace(num_groups=2)

        def next_data(self):
            return np.stack([self.draw(), self.draw()])

        next_memmap = next_data

    monkeypatch.setitem(
        sys.modules, "popxl_addons.variable_factory", types.SimpleNamespace(VariableFactory=VariableFactory)
    )
    with poprep.without_weights(), popxl.Ir().main_graph:
        data = VariableFactory(partial(rvs, size=(3, 5))).next_data()
    assert (data.shape, data.dtype, drawn) == ((2, 3, 5), np.float16, [None])
    assert VariableFactory(partial(rvs, size=(3, 5))).next_data().sum() == 30
