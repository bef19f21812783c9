"""Optimizers' arguments, hash and replacement. Their arithmetic is tested with the rules."""

import numpy as np
import pytest

import popart
from popart import SGD, Adam, Adaptive, DataType
from popart.translation import step_settings
from poprep.compiler.training.hyperparameters import hyperparameter_values
from tests.poprep.compiler.training.sessions import Trainer, options, quadratic, quadratic_inputs

SEPARATE = popart.SGDAccumulatorAndMomentum.Separate
MOMENTUM = {"defaultMomentum": (0.9, True)}


def with_specific(optimizer, weight, **values):
    optimizer.insertSpecific(weight, values)
    return optimizer


def test_defaults_and_given_values_can_be_read_back():
    sgd = SGD({"defaultMomentum": popart.OptimizerValue(0.5, False), "lossScaling": [4, True]})
    adam, adaptive = Adam({"maxWeightNorm": (2, True)}), Adaptive({})
    maps = [sgd.learningRates(), sgd.weightDecays(), sgd.momentums(), sgd.dampenings(), sgd.velocityScalings()]
    maps += [sgd.nesterov(), adam.beta1s(), adam.beta2s(), adam.epss(), adam.maxWeightNorms()]
    maps += [adaptive.learningRates(), adaptive.alphas(), adaptive.momentums(), adaptive.epss()]
    expected = [0.1, 0, 0.5, 0, 1, 0, 0.9, 0.999, 1e-6, 2, 0.01, 0.99, 0, 1e-6]
    assert [values.getDefault().val() for values in maps] == np.float32(expected).tolist()
    assert [values.getDefault().isConst() for values in maps[:3]] == [True, True, False]
    assert (sgd.getLossScalingVal(), popart.ConstSGD(1, loss_scaling=8).getLossScalingVal()) == (4, 8)
    assert repr(popart.OptimizerValue((0.1, False))) == "OptimizerValue(0.1, False)"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD({"learningRate": (1, True)}), "Invalid key, learningRate, in SGD. The allowed keys are defaultL"),
        (lambda: SGD({"defaultWeightDecay": (-1, True)}), r"Negative weight decay \(-1\) in SGD"),
        (lambda: popart.ConstSGD(0), "Constant, zero learning rate in SGD"),
        (lambda: SGD({"defaultVelocityScaling": (0, True)}), "Non-positive velocity scaling"),
        (lambda: SGD({"nesterov": (1, True), "defaultDampening": (0.1, True)}), "requires zero dampening"),
        (lambda: Adam({"lossScaling": (0, False)}), "Loss scaling cannot be 0 in Adam"),
        (lambda: SGD({"lossScaling": (np.inf, False)}), "Loss scaling cannot be inf in SGD"),
        (lambda: Adam({"defaultEps": (np.nan, False)}), "'defaultEps' is NaN"),
        (lambda: Adam({}, accl1_type=DataType.INT32), "must be DataType.FLOAT, FLOAT16 or UNDEFINED"),
        (lambda: Adaptive({}, popart.AdaptiveMode.AdaGrad, rmsprop_tf_variant=True), "only valid with RMSProp"),
        (lambda: SGD({}, [popart.ClipNormSettings(["a"], -1)]), "must be positive"),
        (lambda: with_specific(with_specific(SGD({}), "a"), "a"), "already a specific value"),
        (lambda: with_specific(SGD({}), "a", momentum=(-1, True)), "Negative momentum"),
    ],
)
def test_bad_values_are_refused(make, message):
    with pytest.raises(popart.popart_exception, match=message):
        make()


def test_a_bare_number_is_refused_with_the_form_to_use():
    with pytest.raises(TypeError, match=r"such as \(0.1, True\)"):
        SGD({"defaultLearningRate": 0.1})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (SGD({"defaultLearningRate": (1, False)}), SGD({"defaultLearningRate": (2, False)})),
        (popart.ConstSGD(0.1), SGD({}, [], SEPARATE, accl1Type=DataType.FLOAT16)),
        (SGD(MOMENTUM), SGD(MOMENTUM, accl1Type=DataType.FLOAT16)),
        (with_specific(Adam({}), "a", eps=(1, False)), with_specific(Adam({}), "a", eps=(2, False))),
        (with_specific(with_specific(Adam({}), "a"), "b"), with_specific(with_specific(Adam({}), "b"), "a")),
    ],
)
def test_what_is_not_compiled_in_keeps_the_hash_and_may_be_replaced(first, second):
    assert first._hash() == second._hash()
    first._check_replacement(second)


@pytest.mark.parametrize(
    ("first", "second", "fact"),
    [
        (SGD({}), Adam({}), "the kind of optimizer"),
        (
            popart.ConstSGD(0.1),
            popart.ConstSGD(0.2),
            "learningRate the session has const 0.1, but the new one has const 0.2",
        ),
        (SGD({}), SGD({"lossScaling": (1, False)}), "lossScaling"),
        (SGD(MOMENTUM), SGD(MOMENTUM, [], SEPARATE), "separate"),
        (SGD({}), SGD({}, [popart.ClipNormSettings.clipAllWeights(1)]), "clipping"),
        (Adam({}), Adam({}, popart.AdamMode.Lamb), "mode"),
        (Adam({}), Adam({}, scaled_optimizer_state=True), "scaled state"),
        (Adam({}), with_specific(Adam({}), "a"), "learningRate of 'a'"),
    ],
)
def test_what_is_compiled_in_changes_the_hash_and_cannot_be_replaced(first, second, fact):
    assert first._hash() != second._hash()
    with pytest.raises(popart.popart_exception, match=f"^New optimizer is not a valid replacement. For {fact}"):
        first._check_replacement(second)


def test_the_hash_is_the_same_in_every_process():
    assert (
        Adam({"defaultLearningRate": (0.5, False)}, clip_norm_settings=[popart.ClipNormSettings(["a"], 1)])._hash()
        == 11077726079793417228
    )


def test_compound_values_come_from_the_program_and_the_optimizer_alone():
    def optimizer(rate):
        values = {"defaultLearningRate": (rate, False), "defaultWeightDecay": (0.5, True), "lossScaling": (4, False)}
        return with_specific(SGD(values), "b", momentum=(0.5, False), velocityScaling=(2, True))

    settings = options(2, 4, accumulationAndReplicationReductionType=popart.ReductionType.Mean)
    program = Trainer(quadratic(np.float16), optimizer(1), settings).program
    batching = step_settings(popart.DataFlow(1), settings, None, None).batching
    assert hyperparameter_values(program.variables.values(), optimizer(0.5)._core(), batching) == {
        "lossScaling_FLOAT16": 4,
        "scaledLearningRate0___default___FLOAT16": 0.5 / (4 * 8),
        "weightDecayScaleFactor0___default___FLOAT16": 1 - 0.5 * 0.5,
        "scaledLearningRate1___specific___b": 0.5 / (2 * 2),
        "scaledMomentum1___specific___b": 0.5 / 2,
        "dampeningScaleFactor1___specific___b": 2 / (4 * 4),
    }


def test_a_new_learning_rate_takes_effect_at_once():
    model, inputs = quadratic(), quadratic_inputs()
    trainer = Trainer(model, SGD({"defaultLearningRate": (0, False)}))
    trainer.run(inputs)
    trainer.session.updateOptimizerFromHost(SGD({"defaultLearningRate": (0.25, False)}))
    trainer.run(inputs)
    np.testing.assert_allclose(trainer.state()["b"], model.weights["b"] * (1 - 0.25 * inputs["xb"] ** 2), rtol=1e-6)


@pytest.mark.parametrize(
    ("first", "second", "fact"),
    [
        (SGD({}), SGD({}, accumType=DataType.FLOAT), "accumulator dtype"),
        (SGD(MOMENTUM, [], SEPARATE), SGD(MOMENTUM, [], SEPARATE, accl1Type=DataType.FLOAT), "velocity dtype"),
        (Adam({}), Adam({}, accl1_type=DataType.FLOAT16), "state dtypes"),
        (Adaptive({}), Adaptive({}, rmsprop_tf_variant=True), "tensorflow variant"),
        (SGD(MOMENTUM), SGD(MOMENTUM | {"defaultDampening": (0.5, True)}), "scaledWeightDecay1|dampeningScale"),
    ],
)
def test_a_replacement_that_the_session_cannot_follow_is_refused(first, second, fact):
    assert first._hash() != second._hash()
    with pytest.raises(popart.popart_exception, match=f"not a valid replacement. For {fact}"):
        first._check_replacement(second)
