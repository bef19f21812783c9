import numpy as np
import pytest

import popart
from ipusim.types import BFLOAT16
from tests.poprep.compiler.optimizers.test_rules import BATCHES, CASES, expected_weights, trained
from tests.poprep.compiler.training.sessions import Trainer, linear, options, quadratic, quadratic_inputs, sharded
from tests.running import assert_same_bits


@pytest.mark.parametrize("case", ["SGD0", "SGD1", "SGD2 nesterov", "Adam scaled", "Lamb", "TensorFlow momentum"])
def test_weights_follow_the_formula_and_sharding_changes_no_bit(case):
    model, inputs = quadratic(BFLOAT16), quadratic_inputs(BATCHES, 2, 2, dtype=BFLOAT16)
    optimizer, rule = CASES[case]
    whole = trained(model, optimizer(False), options(2, 2), inputs)
    shards = trained(model, optimizer(True), options(2, 2, optimizerStateTensorLocationSettings=sharded()), inputs)
    expected = expected_weights(model, {name: x.astype(float) for name, x in inputs.items()}, rule)
    for name, weight in whole.items():
        assert_same_bits(shards[name], weight)
        assert abs(expected[name] - model.weights[name].astype(float)).max() > 0.06
        np.testing.assert_allclose(weight.astype(float), expected[name], atol=0.015)


@pytest.mark.parametrize("const", [True, False])
def test_the_loss_scale_is_neither_clipped_nor_rounded(const):
    """bfloat16 would round the scale down to 2¹⁷, and 3 times that differs from the rounded true product."""
    scale = 2.0**17 + 511
    trainer = Trainer(linear(BFLOAT16), popart.SGD({"lossScaling": (scale, const)}), anchors=["Gradient___w"])
    assert trainer.run({"x": np.array([3], BFLOAT16)})["Gradient___w"] == np.array(3 * scale, BFLOAT16) != 3 * 2.0**17


def test_hyperparameters_are_named_after_the_type():
    optimizer = popart.SGD({"defaultLearningRate": (0.5, False), "lossScaling": (2, False)})
    names = ["scaledLearningRate0___default___BFLOAT16", "lossScaling_BFLOAT16"]
    anchors = Trainer(linear(BFLOAT16), optimizer, anchors=names).run({"x": np.ones(1, BFLOAT16)})
    assert [anchors[name] for name in names] == [0.25, 2]


def test_automatic_scaling_watches_the_range_of_bfloat16():
    settings = options(automaticLossScalingSettings=popart.AutomaticLossScalingSettings(enabled=True))
    trainer = Trainer(linear(BFLOAT16), popart.SGD({"lossScaling": (4, False)}), settings, 3, ["finalLossScale"])
    assert trainer.run({"x": np.array([1e6, 1e37, 1], BFLOAT16)})["finalLossScale"].tolist() == [4, 8, 4]
