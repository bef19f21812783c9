"""Small sessions for tests."""

import numpy as np

import popart


def options(replicas=1, **fields):
    result = popart.SessionOptions()
    result.enableReplicatedGraphs, result.replicatedGraphCount = replicas > 1, replicas
    for name, value in fields.items():
        setattr(result, name, value)
    return result


def ipus(count=1):
    return popart.DeviceManager().acquireAvailableDevice(count, connectionType=popart.DeviceConnectionType.OnDemand)


def floats(*values):
    return np.array(values, np.float32)


def scaling(weight=(1, 2)):
    """Return a builder of y = x * w, and the ids of y and of the loss sum(y), whose gradient for w is x."""
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2], "x")
    y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(floats(*weight), "w")])
    return builder, y, builder.aiGraphcore.identityloss([y], reduction=popart.ReductionType.Sum)


def prepared(builder, anchors, batches=1, loss=None, optimizer=None, device=None, model=None, **fields):
    """A session that is ready to run. It trains if it has a loss."""
    settings = options(**fields)
    arguments = {
        "fnModel": model or builder.getModelProto(),
        "dataFlow": popart.DataFlow(batches, anchors),
        "deviceInfo": device or ipus(settings.replicatedGraphCount),
        "userOptions": settings,
    }
    if loss:
        session = popart.TrainingSession(loss=loss, optimizer=optimizer or popart.ConstSGD(1.0), **arguments)
    else:
        session = popart.InferenceSession(**arguments)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def run(session, **inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def staged(session, name="w"):
    info = session.getInfo(name)
    array = np.full(info.shape(), -7, info.data_type_lcase())
    session.readWeights(popart.PyWeightsIO({name: array}))
    return array.tolist()


def on_device(session, name="w"):
    session.weightsToHost()
    return staged(session, name)
