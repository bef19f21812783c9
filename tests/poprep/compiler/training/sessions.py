"""Small models, and a session around them that takes and gives plain arrays."""

from dataclasses import dataclass

import numpy as np

import popart

SHAPES = {"a": (3, 5), "b": (7,)}


@dataclass
class Model:
    builder: popart.Builder
    loss: str
    weights: dict


def quadratic(dtype=np.float32, settings=None, groups=()):
    """The loss is half the sum of (weight * input)², so a weight's gradient is weight * input²."""
    builder, rng, losses, weights = popart.Builder(), np.random.default_rng(0), [], {}
    for name, shape in SHAPES.items():
        weights[name] = rng.uniform(0.5, 1.5, (*groups, *shape)).astype(dtype)
        weight = builder.addInitializedInputTensor(weights[name], settings or popart.VariableSettings(), name)
        x = builder.addInputTensor(popart.TensorInfo(dtype, shape), f"x{name}")
        y = builder.aiOnnx.mul([weight, x])
        losses.append(builder.aiGraphcore.l1loss([builder.aiOnnx.mul([y, y])], 0.5, popart.ReductionType.Sum))
    return Model(builder, builder.aiOnnx.add(losses), weights)


def quadratic_inputs(*leading, dtype=np.float32):
    rng = np.random.default_rng(1)
    return {f"x{name}": rng.uniform(0.5, 1.5, (*leading, *shape)).astype(dtype) for name, shape in SHAPES.items()}


def linear(dtype=np.float32):
    """The loss is w * x for one number w, which starts at 0. Its gradient is x."""
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo(dtype, [1]), "x")
    product = builder.aiOnnx.mul([builder.addInitializedInputTensor(np.zeros(1, dtype), "w"), x])
    return Model(builder, builder.aiGraphcore.identityloss([product], popart.ReductionType.Sum), {})


def chain(ipus=(0, 1, 2), stages=None, product="matmul"):
    """Layer i is h{i} = tanh(h{i-1} times w{i}), on the given IPU. The loss is the sum of the last one."""
    builder, rng, weights = popart.Builder(), np.random.default_rng(2), {}
    h, outputs = builder.addInputTensor("FLOAT", [4, 4], "x"), []
    for layer, ipu in enumerate(ipus):
        weights[f"w{layer}"] = rng.uniform(-1, 1, (4, 4)).astype(np.float32)
        weight = builder.addInitializedInputTensor(weights[f"w{layer}"], f"w{layer}")
        made = [getattr(builder.aiOnnx, product)([h, weight], f"product{layer}")]
        made.append(h := builder.aiOnnx.tanh(made, f"h{layer}"))
        if layer == len(ipus) - 1:
            made.append(builder.aiGraphcore.identityloss([h], popart.ReductionType.Sum, "loss"))
        outputs.append(h)
        for tensor in made:
            if ipu is not None:
                builder.virtualGraph(tensor, ipu)
            if stages and stages[layer] is not None:
                builder.pipelineStage(tensor, stages[layer])
    model = Model(builder, made[-1], weights)
    model.layers = outputs
    return model


def options(replicas=1, accumulation=None, **fields):
    result = popart.SessionOptions()
    result.enableReplicatedGraphs, result.replicatedGraphCount = replicas > 1, replicas
    result.enableGradientAccumulation, result.accumulationFactor = accumulation is not None, accumulation or 1
    for name, value in fields.items():
        setattr(result, name, value)
    return result


def pipelined(replicas=1, accumulation=None, **fields):
    fields = {"virtualGraphMode": popart.VirtualGraphMode.Manual, "enablePipelining": True, **fields}
    return options(replicas, accumulation, **fields)


def sharded(domain=None, storage=popart.TensorStorage.OnChip, minimum=2):
    location = popart.TensorLocation(storage, popart.ReplicatedTensorSharding.On, domain or popart.CommGroup())
    return popart.TensorLocationSettings(location, 2, minimum)


class Trainer:
    """A prepared session. With no optimizer it is an inference session."""

    def __init__(self, model, optimizer, settings=None, batches=1, anchors=(), ipus=1, proto=None):
        settings = settings or options()
        device = popart.DeviceManager().createIpuModelDevice({"numIPUs": ipus * settings.replicatedGraphCount})
        proto, flow = proto or model.builder.getModelProto(), popart.DataFlow(batches, anchors)
        if optimizer:
            self.session = popart.TrainingSession(proto, flow, model.loss, optimizer, device, userOptions=settings)
        else:
            self.session = popart.InferenceSession(proto, flow, device, userOptions=settings)
        self.session.prepareDevice()
        self.session.weightsFromHost()
        self.program = self.session.getIr()

    def run(self, inputs, *handle):
        anchors = self.session.initAnchorArrays()
        self.session.run(*handle, popart.PyStepIO(inputs, anchors))
        return anchors

    def state(self, roles=("weight", "optimizer_state")):
        variables = (v for v in self.program.variables.values() if v.role in roles)
        arrays = {v.name: np.empty(v.host_shape, v.type.dtype) for v in variables}
        self.session.weightsToHost()
        self.session.readWeights(popart.PyWeightsIO(arrays))
        return arrays

    def instructions(self, name=None):
        return [i for i in self.program.entries["main"].region.walk() if name in (None, i.op.name)]
