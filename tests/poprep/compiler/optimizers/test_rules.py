"""Every optimizer against its textbook formula in float64."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest

import popart
from popart import AdamMode, AdaptiveMode, WeightDecayMode
from tests.frontends.popart.sessions import prepared, run
from tests.poprep.compiler.training.sessions import Trainer, linear, options, quadratic, quadratic_inputs
from tests.running import assert_same_bits

RATE, DECAY, MOMENTUM, DAMPENING, BETA1, BETA2, EPS, LIMIT, SCALE = 0.02, 0.1, 0.8, 0.25, 0.7, 0.9, 0.01, 3.0, 8.0
BATCHES = 4
SEPARATE = popart.SGDAccumulatorAndMomentum.Separate


def sgd(w, g, state, momentum=MOMENTUM, dampening=DAMPENING, nesterov=False):
    g = g + DECAY * w
    state["v"] = momentum * state["v"] + (1 - dampening) * g
    return w - RATE * (g + momentum * state["v"] if nesterov else state["v"])


def adam(w, g, state, mode, l2=False):
    g = g + DECAY * w * l2
    state["t"] += 1
    m = state["m"] = BETA1 * state["m"] + (1 - BETA1) * g
    if mode is AdamMode.AdaMax:
        root = state["v"] = np.maximum(BETA2 * state["v"], abs(g))
    else:
        state["v"] = BETA2 * state["v"] + (1 - BETA2) * g**2
        root = np.sqrt(state["v"] / (1 if "NoBias" in mode.name else 1 - BETA2 ** state["t"]))
    x = m / (1 if "NoBias" in mode.name else 1 - BETA1 ** state["t"]) / (root + EPS) + DECAY * w * (not l2)
    return w - RATE * x * (min(np.linalg.norm(w), LIMIT) / np.linalg.norm(x) if "Lamb" in mode.name else 1)


def adaptive(w, g, state, mode, l2=False, momentum=0, tensorflow=False):
    g = g + DECAY * w * l2
    squares = state.get("squares", int(tensorflow))
    squares = state["squares"] = (
        squares + g**2 if mode is AdaptiveMode.AdaGrad else BETA2 * squares + (1 - BETA2) * g**2
    )
    if mode is AdaptiveMode.CenteredRMSProp:
        state["mean"] = BETA2 * state["mean"] + (1 - BETA2) * g
        squares = squares - state["mean"] ** 2
    x = g / (np.sqrt(squares + EPS) if tensorflow else np.sqrt(squares) + EPS)
    if mode is AdaptiveMode.AdaDelta:
        x = g * np.sqrt((state["steps"] + EPS) / (squares + EPS))
        state["steps"] = BETA2 * state["steps"] + (1 - BETA2) * x**2
    inside, outside = (RATE, 1) if tensorflow and momentum else (1, RATE)
    state["v"] = momentum * state["v"] + inside * x
    return w - outside * (state["v"] + DECAY * w * (not l2))


def make(kind, values, const, **arguments):
    values = {"defaultLearningRate": RATE, "defaultWeightDecay": DECAY, "lossScaling": SCALE, **values}
    return kind({key: (value, const) for key, value in values.items()}, **arguments)


def cases():
    def sgd_case(values, oracle, **arguments):
        return partial(make, popart.SGD, {"defaultVelocityScaling": 4, **values}, **arguments), oracle

    heavy = {"defaultMomentum": MOMENTUM, "defaultDampening": DAMPENING}
    ahead, looking_ahead = {"defaultMomentum": MOMENTUM, "nesterov": 1}, partial(sgd, dampening=0, nesterov=True)
    yield "SGD0", sgd_case({"defaultDampening": DAMPENING}, partial(sgd, momentum=0))
    yield "SGD1", sgd_case(heavy, sgd)
    yield "SGD2", sgd_case(heavy, sgd, accumulatorAndMomentum=SEPARATE)
    yield "SGD1 nesterov", sgd_case(ahead, looking_ahead)
    yield "SGD2 nesterov", sgd_case(ahead, looking_ahead, accumulatorAndMomentum=SEPARATE)

    l2 = {"weight_decay_mode": WeightDecayMode.L2Regularization}
    values = {"defaultBeta1": BETA1, "defaultBeta2": BETA2, "defaultEps": EPS, "defaultMaxWeightNorm": LIMIT}
    adams = partial(make, popart.Adam, values)
    for mode in AdamMode:
        yield mode.name, (partial(adams, mode=mode), partial(adam, mode=mode))
    yield "Adam L2", (partial(adams, **l2), partial(adam, mode=AdamMode.Adam, l2=True))
    yield "Adam scaled", (partial(adams, scaled_optimizer_state=True, **l2), partial(adam, mode=AdamMode.Adam, l2=True))

    def adaptive_case(mode, l2_mode=False, momentum=0, tensorflow=False):
        values = {"defaultAlpha": BETA2, "defaultEps": EPS} | ({"defaultMomentum": momentum} if momentum else {})
        optimizer = partial(
            make, popart.Adaptive, values, mode=mode, rmsprop_tf_variant=tensorflow, **l2 if l2_mode else {}
        )
        return optimizer, partial(adaptive, mode=mode, l2=l2_mode, momentum=momentum, tensorflow=tensorflow)

    for mode in AdaptiveMode:
        yield mode.name, adaptive_case(mode)
    yield "RMSProp momentum L2", adaptive_case(AdaptiveMode.RMSProp, True, MOMENTUM)
    yield "TensorFlow", adaptive_case(AdaptiveMode.CenteredRMSProp, tensorflow=True)
    yield "TensorFlow momentum", adaptive_case(AdaptiveMode.RMSProp, False, MOMENTUM, True)


CASES = dict(cases())


def expected_weights(model, inputs, rule, divisor=1, clip=None):
    weights = {name: w.astype(np.float64) for name, w in model.weights.items()}
    states = {name: defaultdict(float) for name in weights}
    for batch in range(BATCHES):
        squares = {name: inputs[f"x{name}"][batch].reshape(-1, *w.shape) ** 2 for name, w in weights.items()}
        gradients = {name: w * squares[name].sum(0) / divisor for name, w in weights.items()}
        gradients = clip(gradients) if clip else gradients
        weights = {name: rule(w, gradients[name], states[name]) for name, w in weights.items()}
    return weights


def trained(model, optimizer, settings, inputs):
    trainer = Trainer(model, optimizer, settings, BATCHES)
    trainer.run(inputs)
    return trainer.state(["weight"])


def assert_close(actual, expected):
    for name, weight in expected.items():
        np.testing.assert_allclose(actual[name], weight, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize(("replicas", "accumulation"), [(1, None), (1, 2), (2, 3)])
@pytest.mark.parametrize("case", CASES)
def test_weights_follow_the_formula_whether_or_not_values_are_const(case, replicas, accumulation):
    optimizer, rule = CASES[case]
    model, inputs = quadratic(), quadratic_inputs(BATCHES, accumulation or 1, replicas)
    const, changeable = (trained(model, optimizer(x), options(replicas, accumulation), inputs) for x in (True, False))
    assert_close(const, expected_weights(model, inputs, rule))
    assert_close(changeable, const)


@pytest.mark.parametrize("case", ["SGD1", "SGD2", "Lamb", "TensorFlow momentum"])
def test_const_values_give_the_bits_of_variables_in_float16(case):
    model, inputs = quadratic(np.float16), quadratic_inputs(BATCHES, dtype=np.float16)
    const, changeable = (trained(model, CASES[case][0](x), options(), inputs) for x in (True, False))
    for name in const:
        assert_same_bits(changeable[name], const[name])
        np.testing.assert_allclose(const[name], expected_weights(model, inputs, CASES[case][1])[name], rtol=0.01)


@pytest.mark.parametrize("strategy", popart.MeanReductionStrategy)
@pytest.mark.parametrize("accumulation", [None, 3])
@pytest.mark.parametrize("case", ["SGD0", "SGD1", "SGD2", "Adam L2", "RMSProp momentum L2"])
def test_a_mean_divides_by_micro_batches_and_replicas(case, accumulation, strategy):
    settings = options(2, accumulation, accumulationAndReplicationReductionType=popart.ReductionType.Mean)
    settings.meanAccumulationAndReplicationReductionStrategy = strategy
    model, inputs = quadratic(), quadratic_inputs(BATCHES, accumulation or 1, 2)
    expected = expected_weights(model, inputs, CASES[case][1], 2 * (accumulation or 1))
    assert_close(trained(model, CASES[case][0](True), settings, inputs), expected)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("case", ["SGD0", "SGD1", "SGD2", "SGD1 nesterov", "Adam", "Lamb"])
def test_clipping_limits_the_norm_of_each_group(case, together):
    groups = {("a", "b"): 2.0} if together else {("a",): 1.0, ("b",): 1000.0}

    def clip(gradients):
        for names, limit in groups.items():
            norm = np.sqrt(sum((gradients[name] ** 2).sum() for name in names))
            gradients |= {name: gradients[name] * min(1, limit / norm) for name in names}
        return gradients

    clipping = [popart.ClipNormSettings.clipWeights(names, limit) for names, limit in groups.items()]
    optimizer = CASES[case][0](
        True, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(2)] if together else clipping
    )
    model, inputs = quadratic(), quadratic_inputs(BATCHES, 2, 2)
    assert_close(
        trained(model, optimizer, options(2, 2), inputs), expected_weights(model, inputs, CASES[case][1], clip=clip)
    )


@pytest.mark.parametrize(("groups", "message"), [([["a", "c"]], r"names \['c'\]"), ([["a"], ["a"]], "groups 0 and 1")])
def test_bad_clip_groups_are_refused(groups, message):
    optimizer = popart.ConstSGD(0.1, clip_norm_settings=[popart.ClipNormSettings(names, 1) for names in groups])
    with pytest.raises(popart.popart_exception, match=message):
        Trainer(quadratic(), optimizer)


def test_a_weight_with_its_own_values_gets_its_own_variant_and_tensors():
    optimizer = make(popart.SGD, {"defaultDampening": DAMPENING}, True)
    optimizer.insertSpecific("b", {"momentum": (MOMENTUM, False)})
    model, inputs = quadratic(), quadratic_inputs(BATCHES)
    trainer = Trainer(model, optimizer, batches=BATCHES)
    assert list(trainer.program.variables) == ["a", "b", "Accl___b", "scaledMomentum1___specific___b"]
    trainer.run(inputs)
    plain, heavy = (expected_weights(model, inputs, rule) for rule in (partial(sgd, momentum=0), sgd))
    assert_close(trainer.state(), {"a": plain["a"], "b": heavy["b"]})
    optimizer.insertSpecific("c", {})
    with pytest.raises(popart.popart_exception, match=r"specific values for \['c'\]"):
        Trainer(model, optimizer)


@pytest.mark.parametrize(
    ("case", "prefixes"),
    [
        ("SGD2", ["Accl1___"]),
        ("AdamNoBias", ["Accl1___", "Accl2___"]),
        ("Adam scaled", ["Accl1___", "Accl2___", "Step___", "PreviousLossScaling_"]),
        ("AdaDelta", ["Accl1___", "Accl2___"]),
        ("TensorFlow momentum", ["Accl1___", "Accl3___"]),
    ],
)
def test_training_resumes_from_the_named_state_in_a_checkpoint(case, prefixes, tmp_path):
    model, inputs = quadratic(), quadratic_inputs(2)
    first = Trainer(model, CASES[case][0](False), options(accumulation=2))
    assert list(first.state(["optimizer_state"])) == [prefix + name for name in "ab" for prefix in prefixes]
    first.run(inputs)
    first.session.modelToHost(tmp_path / "model.onnx")
    second = Trainer(model, CASES[case][0](False), options(accumulation=2), proto=str(tmp_path / "model.onnx"))
    first.run(inputs)
    second.run(inputs)
    np.testing.assert_equal(second.state(), first.state())


def test_scaled_moments_follow_a_new_loss_scale():
    def optimizer(scale):
        values = {"lossScaling": (scale, False), "defaultBeta1": (0.5, True)}
        return popart.Adam(values, scaled_optimizer_state=True)

    trainer, inputs = Trainer(quadratic(), optimizer(2)), quadratic_inputs()
    trainer.run(inputs)
    before = trainer.state()
    trainer.session.updateOptimizerFromHost(optimizer(8))
    trainer.run(inputs)
    expected = 0.5 * 4 * before["Accl1___b"] + 0.5 * 8 * before["b"] * inputs["xb"] ** 2
    np.testing.assert_allclose(trainer.state()["Accl1___b"], expected, rtol=1e-6)


def test_lamb_takes_a_plain_step_from_a_weight_of_zeros():
    builder = popart.Builder()
    weight = builder.addInitializedInputTensor(np.zeros(4, np.float32), "w")
    model = type(quadratic())(builder, builder.aiGraphcore.identityloss([weight]), {})
    trainer = Trainer(model, popart.Adam({}, AdamMode.Lamb))
    trainer.run({})
    np.testing.assert_allclose(trainer.state()["w"], -0.1, rtol=1e-4)


def test_terms_that_const_values_make_idle_cost_no_ops():
    trainer = Trainer(quadratic(), popart.SGD({"defaultLearningRate": (0.1, False)}))
    assert "weightDecayScaleFactor0___default___FLOAT" in trainer.program.variables
    assert [i.op.name for i in trainer.instructions() if i.site.part == "update"] == ["Mul", "Sub"] * 2


@pytest.mark.parametrize("variant", popart.SGDAccumulatorAndMomentum)
@pytest.mark.parametrize("strategy", popart.MeanReductionStrategy)
def test_nesterov_looks_ahead_by_the_mean_gradient(strategy, variant):
    settings = options(2, 4, accumulationAndReplicationReductionType=popart.ReductionType.Mean)
    settings.meanAccumulationAndReplicationReductionStrategy = strategy
    values = {"defaultLearningRate": (1, True), "defaultMomentum": (0.5, True), "nesterov": (1, True)}
    trainer = Trainer(linear(), popart.SGD(values, [], variant), settings)
    trainer.run({"x": np.ones((4, 2), np.float32)})
    assert trainer.state()["w"] == -1.5


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_combined_velocity_collects_only_its_own_groups_gradients(accumulation):
    builder, pairs = popart.Builder(), popart.CommGroup(popart.CommGroupType.Consecutive, 2)
    w = builder.addInitializedInputTensor(np.zeros((2, 1), np.float32), popart.VariableSettings(pairs), "w")
    loss = builder.aiOnnx.mul([builder.addInputTensor("FLOAT", [1], "x"), w])
    optimizer = popart.SGD({"defaultLearningRate": (1, True), "defaultMomentum": (0.5, True)})
    fields = {"replicas": 4, "enableGradientAccumulation": accumulation > 1, "accumulationFactor": accumulation}
    session = prepared(builder, {w: popart.AnchorReturnType("Final")}, 2, loss, optimizer, **fields)
    weights = run(session, x=np.tile(np.float32([1, 2, 4, 8]) / accumulation, 2 * accumulation))[w]
    assert weights.ravel().tolist() == [-2.5 * 3] * 2 + [-2.5 * 12] * 2


@pytest.mark.parametrize(("first", "second", "steps"), [(0, 0.5, [1, 1.5]), (0.5, 0, [1.5, 1])])
def test_nesterov_follows_a_new_momentum(first, second, steps):
    def optimizer(momentum):
        values = {"defaultLearningRate": (1, True), "defaultMomentum": (momentum, False), "nesterov": (1, True)}
        return popart.SGD(values)

    trainer, weights = Trainer(linear(), optimizer(first)), [0]
    for _ in steps:
        trainer.run({"x": np.ones(1, np.float32)})
        trainer.session.updateOptimizerFromHost(optimizer(second))
        weights.append(trainer.state()["w"].item())
    assert (-np.diff(weights)).tolist() == steps
    assert optimizer(first)._hash() != optimizer(second)._hash()


@pytest.mark.parametrize("variant", popart.SGDAccumulatorAndMomentum)
@pytest.mark.parametrize(("accumulator", "total"), [(popart.DataType.FLOAT, 2056), (popart.DataType.UNDEFINED, 2048)])
def test_sgd_without_momentum_accumulates_in_its_accumulator_type(variant, accumulator, total):
    optimizer = popart.SGD({"defaultLearningRate": (1, True)}, accumulatorAndMomentum=variant, accumType=accumulator)
    trainer = Trainer(linear(np.float16), optimizer, options(accumulation=9))
    trainer.run({"x": np.array([2048] + [1] * 8, np.float16)})
    assert trainer.state()["w"] == -total


@pytest.mark.parametrize(("limit", "x", "weight"), [(np.inf, 3, -3), (0, 3, 0), (0, 0, 0)])
def test_a_clip_limit_may_be_infinite_or_zero(limit, x, weight):
    optimizer = popart.ConstSGD(1, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(limit)])
    trainer = Trainer(linear(), optimizer, anchors=["GlobalNorm___0"])
    assert trainer.run({"x": np.float32([x])})["GlobalNorm___0"] == x
    assert trainer.state()["w"] == weight


def test_no_reduction_is_refused_only_where_there_are_gradients_to_reduce():
    none = {"accumulationAndReplicationReductionType": popart.ReductionType.NoReduction}
    trainer = Trainer(linear(), popart.ConstSGD(1), options(**none))
    trainer.run({"x": np.float32([3])})
    assert trainer.state()["w"] == -3
    Trainer(model := linear(), None, options(2, **none), anchors=[model.loss])
    with pytest.raises(popart.popart_exception, match="each update has 6 gradients"):
        Trainer(linear(), popart.ConstSGD(1), options(2, 3, **none))


def test_scaled_moments_are_clipped_by_the_norm_of_the_true_gradient():
    clipping = [popart.ClipNormSettings.clipAllWeights(2)]
    optimizer = popart.Adam({"lossScaling": (8, True)}, clip_norm_settings=clipping, scaled_optimizer_state=True)
    trainer = Trainer(linear(), optimizer, anchors=["GlobalNorm___0"])
    assert trainer.run({"x": np.float32([4])})["GlobalNorm___0"] == 4
    np.testing.assert_allclose(trainer.state()["Accl1___w"], 0.1 * 2 * 8, rtol=1e-6)
