"""Pipelining against a direct simulation, in which stages run cycle by cycle on the weights that they find."""

import numpy as np
import pytest

import popart
from tests.poprep.compiler.training.sessions import Model, Trainer, chain, options, pipelined, sharded

RATE, BATCHES = 0.1, 9
X = np.random.default_rng(3).uniform(-1, 1, (2, BATCHES, 2, 4, 4)).astype(np.float32)


def simulate(weights, x, product, recompute=False):
    """Update `weights` with one run over (micro-batches, replicas, ...), and return the last layer's outputs."""
    last = len(weights) - 1
    multiply = np.matmul if product == "matmul" else np.multiply
    inputs, outputs, seen, incoming = {(0, m): x[m] for m in range(len(x))}, {}, {}, {}

    def forward(layer, m):
        seen[layer, m] = weights[layer].copy()
        inputs[layer + 1, m] = outputs[layer, m] = np.tanh(multiply(inputs[layer, m], weights[layer]))

    def backward(layer, m):
        y, w = outputs[layer, m], seen[layer, m] if product == "matmul" else weights[layer]
        if recompute:
            y, w = np.tanh(multiply(inputs[layer, m], weights[layer])), weights[layer]
        dz = incoming.get((layer, m), 1) * (1 - y**2)
        incoming[layer - 1, m] = dz @ w.T if product == "matmul" else dz * w
        gradient = inputs[layer, m].mT @ dz if product == "matmul" else inputs[layer, m] * dz
        weights[layer] = weights[layer] - RATE * gradient.sum(0)

    for cycle in range(len(x) + 2 * last):
        for stage in (stage for stage in range(2 * last + 1) if 0 <= cycle - stage < len(x)):
            if stage <= last:
                forward(stage, cycle - stage)
            if stage >= last:
                backward(2 * last - stage, cycle - stage)
    return np.stack([outputs[last, m] for m in range(len(x))])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("product", ["matmul", "mul"])
@pytest.mark.parametrize("ipus", [(0, 1), (0, 1, 2), (0, 1, 0, 1)])
def test_micro_batches_see_the_weights_of_a_real_pipeline(ipus, product, recompute):
    model = chain(ipus, range(len(ipus)), product)
    strategy = popart.RecomputationType.Pipeline if recompute else popart.RecomputationType.NoRecompute
    settings = pipelined(2, autoRecomputation=strategy)
    trainer = Trainer(model, popart.ConstSGD(RATE), settings, BATCHES, [model.layers[-1]], ipus=3)
    weights = [w.astype(np.float64) for w in model.weights.values()]
    for x in X:  # The pipeline drains between runs.
        outputs = trainer.run({"x": x})[model.layers[-1]]
        np.testing.assert_allclose(outputs, simulate(weights, x, product, recompute), atol=1e-4)
    np.testing.assert_allclose(list(trainer.state().values()), weights, atol=1e-4)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_called_subgraph_is_as_stale_as_its_ops_in_line(recompute):
    builder, weights = popart.Builder(), chain().weights
    h = builder.addInputTensor("FLOAT", [4, 4], "x")
    for ipu, (name, weight) in enumerate(weights.items()):
        layer = builder.createSubgraphBuilder()
        operands = [layer.addInputTensor("FLOAT", [4, 4]) for _ in range(2)]
        with layer.virtualGraph(ipu):
            layer.addOutputTensor(layer.aiOnnx.tanh([layer.aiOnnx.matmul(operands)]))
        with builder.virtualGraph(ipu):
            (h,) = builder.aiGraphcore.call([h, builder.addInitializedInputTensor(weight, name)], 1, layer)
    with builder.virtualGraph(2):
        called = Model(builder, builder.aiGraphcore.identityloss([h], popart.ReductionType.Sum), weights)
    strategy = popart.RecomputationType.Pipeline if recompute else popart.RecomputationType.NoRecompute
    settings = pipelined(2, autoRecomputation=strategy)
    np.testing.assert_array_equal(weights_after(called, settings, BATCHES), weights_after(chain(), settings, BATCHES))


def weights_after(model, settings, batches):
    trainer = Trainer(model, popart.ConstSGD(RATE), settings, batches, ipus=3)
    trainer.run({"x": X[0]})
    return np.array(list(trainer.state().values()))


def test_staleness_is_large_enough_for_the_simulation_to_show():
    difference = weights_after(chain(), pipelined(2), BATCHES) - weights_after(chain(), options(2), BATCHES)
    assert np.abs(difference).max() > 0.1


def test_with_accumulation_a_pipeline_changes_no_bit():
    settings = pipelined(2, BATCHES, autoRecomputation=popart.RecomputationType.Pipeline)
    np.testing.assert_array_equal(weights_after(chain(), settings, 1), weights_after(chain(), options(2, BATCHES), 1))


def test_neighbouring_stages_on_one_ipu_are_one_stage():
    merged = weights_after(chain((0, 0, 1), (0, 1, 2)), pipelined(2), BATCHES)
    np.testing.assert_array_equal(merged, weights_after(chain((0, 0, 1)), pipelined(2), BATCHES))


def test_the_program_names_the_old_weights_that_no_device_holds():
    trainer = Trainer(chain(), popart.ConstSGD(RATE), pipelined(), BATCHES, ipus=3)
    stale = trainer.program.execution.stale_weights
    (loop,) = trainer.instructions("Repeat")
    assert len(stale) == 4 + 2
    assert set(stale) <= {slot.name for slot in loop.op.body.parameters}


def test_the_forward_only_program_leaves_the_weights_alone():
    model = chain()
    settings = pipelined(
        2, BATCHES, createImplicitPipeliningFwdOnlyProgram=True, weightTensorLocationSettings=sharded()
    )
    trainer = Trainer(model, popart.ConstSGD(RATE), settings, 2, [model.layers[-1], "Gradient___w0"], ipus=3)
    outputs = trainer.run({"x": X}, "implicitPipeliningFwdOnly")[model.layers[-1]]
    expected = X
    for weight in model.weights.values():
        expected = np.tanh(expected @ weight)
    np.testing.assert_allclose(outputs, expected, atol=1e-6)
    np.testing.assert_equal(trainer.state(), model.weights)
