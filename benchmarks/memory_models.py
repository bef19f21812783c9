"""The models of the memory benchmark, and what one rank does with them.

Each is a stack of layers `tanh(sum over 4 tensor-parallel replicas of x @ w)`, trained by SGD on 8 replicas. A weight
has a value for each of the 4, sharded over the 2 data-parallel replicas that use it.
"""

import hashlib
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import psutil

import popart
import popdist
import popdist.popart
import poprep
import popxl
from popxl import ops
from popxl.ops import collectives

PARALLEL, REPLICAS, BATCH = 4, 8, 2
RATE = 0.01


@dataclass(frozen=True)
class Model:
    """`kind` is "popart", "popxl", or "phased": PopXL with its weights in a remote buffer."""

    kind: str
    layers: int
    width: int
    folder: Path

    @property
    def shape(self):
        return self.layers, PARALLEL, self.width, self.width

    @property
    def size(self):
        """The bytes of all weights."""
        return 4 * int(np.prod(self.shape))

    def write(self):
        """Write the initial weights, a layer at a time."""
        first = np.random.default_rng(0).standard_normal(self.shape[1:], np.float32) / (2 * self.width**0.5)
        layers = (np.roll(first, layer) for layer in range(self.layers))
        if self.kind == "popart":
            _write_onnx(self, layers)
        else:
            with open(self.folder / "weights", "wb") as file:
                for values in layers:
                    values.tofile(file)

    def clear(self):
        """Write the zeros that the restored session starts from. Restoring overwrites them."""
        with open(self.folder / "zeros", "wb") as file:
            file.truncate(self.size)


def train_save_restore(model):
    """Return the peak private bytes in each phase, and a digest of the steps that follow the save."""
    start, peaks = _popart_session if model.kind == "popart" else _popxl_session, {}
    with _watched(peaks) as enter:
        enter("building")
        with start(model, "weights") as (session, step):
            enter("training")
            first = step()
            step()
            enter("saving")
            poprep.save_checkpoint(session, model.folder / "state.h5")
            enter("training")
            onward = step()
        del session, step
        enter("loading")
        with start(model, "zeros") as (session, step):
            poprep.load_checkpoint(session, model.folder / "state.h5")
            enter("training")
            resumed = step()
    return peaks, _checked_digest(first, onward, resumed)


def train_through_onnx(model):
    """Like `train_save_restore`, for a PopART model that is saved as ONNX."""
    peaks, saved = {}, model.folder / "trained.onnx"
    with _watched(peaks) as enter:
        enter("building")
        with _popart_session(model) as (session, step):
            enter("training")
            first = step()
            enter("saving")
            session.modelToHost(str(saved))
            enter("training")
            onward = step()
        del session, step
        enter("loading")
        with _popart_session(model, path=saved) as (_, step):
            enter("training")
            resumed = step()
    return peaks, _checked_digest(first, onward, resumed)


def _checked_digest(first, onward, resumed):
    assert np.isfinite(onward).all() and (onward != first).any(), "The model does not train."
    assert onward.tobytes() == resumed.tobytes(), "The restored session goes on differently."
    return hashlib.sha256(onward).hexdigest()


@contextmanager
def _watched(peaks):
    """Sample private memory every 2 ms. The kernel's own peak would include the pages of mapped files."""
    process, done, phase = psutil.Process(), threading.Event(), None

    def sample():
        info = process.memory_info()
        peaks[phase] = max(peaks.get(phase, 0), info.rss - info.shared)

    def enter(name):
        nonlocal phase
        phase = name
        sample()

    def watch():
        while not done.wait(0.002):
            if phase:
                sample()

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield enter
    finally:
        done.set()
        watcher.join()


def _inputs(model):
    """Each data-parallel half has its own batch. An instance gets only its replicas' rows."""
    rows = np.random.default_rng(1).standard_normal((REPLICAS // PARALLEL, BATCH, model.width), np.float32)
    local = popdist.getNumLocalReplicas() if popdist.isPopdistEnvSet() else REPLICAS
    return rows.repeat(PARALLEL, axis=0)[popdist.getReplicaIndexOffset() :][:local]


@contextmanager
def _popxl_session(model, file):
    values = np.memmap(model.folder / file, np.float32, "r+", shape=model.shape)
    ir = popxl.Ir("popdist" if popdist.isPopdistEnvSet() else REPLICAS)
    across, along = ir.replica_grouping(1, PARALLEL), ir.replica_grouping(PARALLEL, REPLICAS // PARALLEL)
    with ir.main_graph, popxl.in_sequence():
        if model.kind == "phased":
            buffer = popxl.replica_sharded_buffer(model.shape[1:], popxl.float32, along, entries=model.layers)
            for layer, value in enumerate(values):
                popxl.remote_replica_sharded_variable(value, buffer, layer, name=f"w{layer}", replica_grouping=along)
        else:
            shards = [
                popxl.replica_sharded_variable(value, name=f"w{layer}", replica_grouping=along)[1]
                for layer, value in enumerate(values)
            ]

        def load(layer):
            shard = ops.remote_load(buffer, layer) if model.kind == "phased" else shards[layer]
            return shard, collectives.replicated_all_gather(shard, group=along)

        batch = popxl.h2d_stream((BATCH, model.width), popxl.float32)
        xs = [ops.host_load(batch)]
        for layer in range(model.layers):
            xs.append(ops.tanh(collectives.replicated_all_reduce(xs[-1] @ load(layer)[1], group=across)))
        output = popxl.d2h_stream(xs[-1].shape, popxl.float32)
        ops.host_store(output, collectives.replicated_all_reduce(xs[-1]))
        dy = xs[-1] / model.width  # The loss is half the mean square.
        for layer in reversed(range(model.layers)):
            shard, whole = load(layer)
            dy = dy * (1 - xs[layer + 1] * xs[layer + 1])
            gradient = collectives.replicated_reduce_scatter(
                xs[layer].T @ dy, group=along, configure_output_for_replicated_tensor_sharding=True
            )
            dy = collectives.replicated_all_reduce(dy @ whole.T, group=across)
            ops.var_updates.accumulate_(shard, gradient, -RATE)
            if model.kind == "phased":
                ops.remote_store(buffer, layer, shard)
    inputs = {batch: _inputs(model)}
    with popxl.Session(ir, "cpu", weights_to_host_on_exit=False) as session:
        yield session, lambda: session.run(inputs)[output][0]


def _write_onnx(model, layers):
    builder, kinds = popart.Builder(), popart.CommGroupType
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [BATCH, model.width]), "x")
    for layer, values in enumerate(layers):
        settings = popart.VariableSettings(popart.CommGroup(kinds.Orthogonal, REPLICAS // PARALLEL))
        w = builder.addInitializedInputTensor(values, settings, f"w{layer}")
        builder.saveInitializersExternally([w], str(model.folder / "weights"))
        part = builder.aiOnnx.matmul([x, w])
        across = popart.CommGroup(kinds.Consecutive, PARALLEL)
        x = builder.aiOnnx.tanh([builder.aiGraphcore.replicatedallreduce([part], commGroup=across)])
    builder.addOutputTensor(builder.aiGraphcore.replicatedallreduce([x]))
    builder.addOutputTensor(builder.aiGraphcore.l1loss([x], 1.0))
    builder.saveModelProto(str(model.folder / "model.onnx"))


@contextmanager
def _popart_session(model, _file=None, path=None):
    """Start from the model in `path`, or else from the initial weights."""
    path, options = str(path or model.folder / "model.onnx"), popart.SessionOptions()
    output, loss = (value.name for value in onnx.load(path, load_external_data=False).graph.output)
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, REPLICAS
    if popdist.isPopdistEnvSet():
        popdist.popart.configureSessionOptions(options)
    options.weightTensorLocationSettings.location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    device = popart.DeviceManager().createCpuDevice()
    session = popart.TrainingSession(
        path, popart.DataFlow(1, [output]), loss, popart.ConstSGD(RATE), device, userOptions=options
    )
    session.prepareDevice()
    session.weightsFromHost()
    inputs = {"x": _inputs(model)}

    def step():
        session.run(popart.PyStepIO(inputs, anchors := session.initAnchorArrays()))
        return anchors[output][0]

    yield session, step
