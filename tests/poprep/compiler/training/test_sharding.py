"""Tensor locations and replica groups."""

import numpy as np
import pytest

import popart
from poprep.testing import assert_same_on_ranks
from tests.poprep.compiler.training.sessions import (
    Model,
    Trainer,
    chain,
    options,
    pipelined,
    quadratic,
    quadratic_inputs,
    sharded,
)
from tests.running import assert_same_bits

CLIP = [popart.ClipNormSettings.clipAllWeights(0.5)]
DECAY = {"defaultWeightDecay": (0.1, True), "defaultLearningRate": (0.01, False)}
MOMENTUM = {**DECAY, "defaultMomentum": (0.9, True)}
OPTIMIZERS = {
    "SGD0": popart.SGD(DECAY, CLIP),
    "SGD1": popart.SGD({**MOMENTUM, "nesterov": (1, True)}),
    "SGD2": popart.SGD(MOMENTUM, CLIP, popart.SGDAccumulatorAndMomentum.Separate),
    "Adam": popart.Adam(DECAY),
    "Lamb": popart.Adam(DECAY, popart.AdamMode.Lamb, clip_norm_settings=CLIP),
    "AdaDelta": popart.Adaptive(MOMENTUM, popart.AdaptiveMode.AdaDelta),
}
WEIGHTS, STATE, ACCUMULATORS = (f"{x}TensorLocationSettings" for x in ("weight", "optimizerState", "accumulator"))
THREE = popart.CommGroup(popart.CommGroupType.Consecutive, 3)
LOCATIONS = [
    {WEIGHTS: sharded()},
    {STATE: sharded()},
    {WEIGHTS: sharded(), STATE: sharded(), ACCUMULATORS: sharded()},
    {WEIGHTS: sharded(), STATE: sharded(THREE)},
    {"tensorLocationSettingsOverride": dict.fromkeys(["b", "Accl2___a"], sharded().location)},
]


@pytest.mark.parametrize(("accumulation", "dtype"), [(None, np.float32), (2, np.float32), (2, np.float16)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sharding_changes_no_bit(name, accumulation, dtype):
    inputs = quadratic_inputs(3, accumulation or 1, 6, dtype=dtype)

    def results(locations):
        trainer = Trainer(quadratic(dtype), OPTIMIZERS[name], options(6, accumulation, **locations), 3, ["b"])
        return {"anchor": trainer.run(inputs)["b"], **trainer.state()}

    expected = results({})
    for locations in LOCATIONS:
        for key, actual in results(locations).items():
            assert_same_bits(actual, expected[key])


def test_locations_follow_thresholds_domains_and_overrides():
    settings = options(6, 2, **{WEIGHTS: sharded(minimum=8), ACCUMULATORS: sharded(minimum=100)})
    settings.optimizerStateTensorLocationSettings = sharded(THREE, popart.TensorStorage.OffChip)
    settings.tensorLocationSettingsOverride = {"Accl2___b": popart.TensorLocation()}
    program = Trainer(quadratic(), popart.Adam({}), settings).program
    assert {name: (v.type.shape, v.shards, v.off_chip) for name, v in program.variables.items()} == {
        "a": ((3,), 6, False),
        "b": ((7,), 1, False),
        "Accl1___a": ((5,), 3, True),
        "Accl2___a": ((5,), 3, True),
        "Accl1___b": ((3,), 3, True),
        "Accl2___b": ((7,), 1, False),
        "Step___a": ((), 1, False),
        "Step___b": ((), 1, False),
        "Accum___a": ((3, 5), 1, False),
        "Accum___b": ((7,), 1, False),
    }
    assert program.execution.accumulator_shards == (("Accum___a", 6), ("Accum___b", 6))


@pytest.mark.parametrize("name", ["SGD1", "Lamb"])
def test_the_accumulation_loop_holds_no_collective(name):
    trainer = Trainer(quadratic(), OPTIMIZERS[name], options(4, 5, **LOCATIONS[2]))
    (loop,) = (i for i in trainer.instructions("Repeat") if i.op.count == 5)
    assert [i.op.effect for i in loop.walk() if i.op.effect] == ["host"] * 2
    assert trainer.instructions("ReduceScatter") and not trainer.instructions("AllReduce")


def test_one_replica_warns_and_does_not_shard(caplog):
    program = Trainer(quadratic(), popart.ConstSGD(0.1), options(**{WEIGHTS: sharded()})).program
    assert not program.variables["a"].sharded
    assert "sharding is ignored" in caplog.text


@pytest.mark.parametrize("locations", [{}, LOCATIONS[2]])
def test_each_group_trains_its_own_weights(locations):
    grouped = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Orthogonal, 2))
    model, inputs = quadratic(settings=grouped, groups=[2]), quadratic_inputs(2, 4)
    optimizer = popart.SGD({"defaultMomentum": (0.5, True)}, [], popart.SGDAccumulatorAndMomentum.Separate)
    trainer = Trainer(model, optimizer, options(4, 2, **locations))
    trainer.run(inputs)
    gradient = model.weights["b"] * (inputs["xb"] ** 2).reshape(2, 2, 2, 7).sum((0, 1))
    np.testing.assert_allclose(trainer.state()["Accl1___b"], gradient, rtol=1e-6)
    np.testing.assert_allclose(trainer.state()["b"], model.weights["b"] - 0.1 * gradient, atol=1e-6)


def test_clipping_a_grouped_weight_with_a_shared_one_takes_the_norm_of_all_groups():
    builder, own = popart.Builder(), popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Ungrouped, 0))
    a = builder.addInitializedInputTensor(np.zeros((2, 1), np.float32), own, "a")
    b = builder.addInitializedInputTensor(np.zeros(1, np.float32), "b")
    product = builder.aiOnnx.mul([builder.aiOnnx.add([a, b]), builder.addInputTensor("FLOAT", [1], "x")])
    model = Model(builder, builder.aiGraphcore.identityloss([product], popart.ReductionType.Sum), {})
    trainer = Trainer(model, popart.SGD({"defaultLearningRate": (1, True)}, CLIP), options(2))
    trainer.run({"x": np.float32([[3], [5]])})
    step = -np.concatenate([trainer.state()["a"][:, 0], trainer.state()["b"]])
    np.testing.assert_allclose(step, np.array([3, 5, 8]) * 0.5 / 98**0.5, rtol=1e-6)


def test_a_domain_must_divide_the_group():
    pairs = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Consecutive, 3))
    settings = options(6, **{WEIGHTS: sharded(popart.CommGroup(popart.CommGroupType.Consecutive, 2))})
    with pytest.raises(
        popart.popart_exception, match="groups of 3 replicas, so it cannot be sharded over a domain of 2"
    ):
        Trainer(quadratic(settings=pairs, groups=[2]), popart.ConstSGD(0.1), settings)


def test_ranks_give_the_same_bits():
    def train():
        results = []
        for name, accumulation in [("SGD1", 5), ("Lamb", 5), ("Adam", None)]:
            trainer = Trainer(chain(), OPTIMIZERS[name], pipelined(4, accumulation, **LOCATIONS[2]), 5, ["w0"], ipus=3)
            x = np.random.default_rng(0).random((5, accumulation or 1, 4, 4, 4), np.float32)
            results += [trainer.run({"x": x}), trainer.state()]
        return results

    assert np.isfinite(assert_same_on_ranks(train, (1, 2))[-1]["w0"]).all()
