"""Sessions of both front ends whose costs have closed forms. They are on offline devices, so none can run."""

import numpy as np

import popart
import popxl
from tests.poprep.compiler.training.sessions import options

WIDTH, ROWS = 64, 32
WEIGHT = WIDTH * WIDTH * 4
ACTIVATION = ROWS * WIDTH * 4
PRODUCT_FLOPS = 2 * ROWS * WIDTH * WIDTH


def offline(ipus=1, version="ipu2"):
    return popart.DeviceManager().createOfflineIPUDevice({"numIPUs": ipus, "ipuVersion": version})


def mlp(
    layers=2,
    settings=None,
    optimizer=None,
    *,
    ipus=1,
    rows=ROWS,
    width=WIDTH,
    batches=1,
    device=None,
    mark=lambda builder, layer, made: made[-1],
    weight_name="w{}",
    variable_settings=None,
    name="training",
):
    """Layers of tanh(h times w), spread evenly over `ipus`. `mark` may annotate a layer, and returns its output."""
    settings, builder = settings or options(), popart.Builder()
    replicas = settings.replicatedGraphCount
    sharing = variable_settings or popart.VariableSettings()
    zeros = np.broadcast_to(np.float32(0), sharing.shapeOnHost([width, width], replicas))
    h = builder.addInputTensor("FLOAT", [rows, width], "x")
    for layer in range(layers):
        with builder.virtualGraph(layer * ipus // layers):
            weight = builder.addInitializedInputTensor(zeros, sharing, weight_name.format(layer))
            product = builder.aiOnnx.matmul([h, weight], f"product{layer}")
            h = mark(builder, layer, [product, builder.aiOnnx.tanh([product], f"h{layer}")])
    with builder.virtualGraph(ipus - 1):
        loss = builder.aiGraphcore.identityloss([h], popart.ReductionType.Sum)
    flow = popart.DataFlow(batches, {loss: popart.AnchorReturnType("All")})
    optimizer, device = optimizer or popart.ConstSGD(0.1), device or offline(replicas * ipus)
    proto = builder.getModelProto()
    return popart.TrainingSession(proto, flow, loss, optimizer, device, userOptions=settings, name=name)


def xl(build, replicas=1, transfers=1, device="cpu"):
    """`build(ir)` fills the main graph, in sequence."""
    ir = popxl.Ir(replication=replicas)
    ir.num_host_transfers = transfers
    with ir.main_graph, popxl.in_sequence():
        build(ir)
    return popxl.Session(ir, device)


def load(shape=(ROWS, WIDTH), dtype=popxl.float32):
    return popxl.ops.host_load(popxl.h2d_stream(shape, dtype, name="in"), "x")


def store(x):
    popxl.ops.host_store(popxl.d2h_stream(x.shape, x.dtype, name="out"), x)


def weight(name="w"):
    return popxl.variable(np.zeros((WIDTH, WIDTH), np.float32), name=name)
