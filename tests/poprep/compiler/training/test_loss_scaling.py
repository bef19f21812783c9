import numpy as np
import pytest

import popart
from tests.poprep.compiler.training.sessions import Model, Trainer, options, quadratic

SCALE, COUNTS = "finalLossScale", "Accum___autoLossScaleStats"


def linear(reduction=popart.ReductionType.Sum):
    """The gradient of the float16 weight is the input times the loss scale."""
    builder = popart.Builder()
    weight = builder.addInitializedInputTensor(np.zeros(4, np.float16), "w")
    y = builder.aiOnnx.mul([weight, builder.addInputTensor("FLOAT16", [4], "x")])
    return Model(builder, builder.aiGraphcore.identityloss([y], reduction), {})


def automatic(replicas=1, accumulation=None, **fields):
    scaling = popart.AutomaticLossScalingSettings(enabled=True, **fields)
    return options(replicas, accumulation, automaticLossScalingSettings=scaling)


def sgd(scale, const=False):
    return popart.SGD({"lossScaling": (scale, const), "defaultLearningRate": (2.0**-6, True)})


@pytest.mark.parametrize(
    ("period", "expected"), [(1, [256, 512, 1024, 512, 1024, 512]), (2, [256, 512, 512, 1024, 1024, 512])]
)
@pytest.mark.parametrize(("replicas", "accumulation"), [(1, None), (1, 2), (2, 2)])
def test_the_scale_doubles_until_a_gradient_on_any_replica_is_large(replicas, accumulation, period, expected):
    x = np.ones((6, accumulation or 1, replicas, 4), np.float16)
    x[:, 0, -1, 0] = 8  # 8 * 1024 is the first product beyond 65504 / 8.
    trainer = Trainer(linear(), sgd(256), automatic(replicas, accumulation, updatePeriod=period), 6, [SCALE])
    scales = trainer.run({"x": x})[SCALE].reshape(6, -1)
    np.testing.assert_array_equal(scales, np.broadcast_to(np.array(expected)[:, None], scales.shape))
    np.testing.assert_array_equal(trainer.state()["w"], -x.sum((0, 1, 2)) / 64)


def test_named_gradients_are_counted_over_the_micro_batches():
    method = popart.GradientTensorTrackingMethod.GradientsOfUserSpecifiedTensors
    settings = automatic(1, 2, toTrackTensors=["w", "Mul:0"], gradientTensorTrackingMethod=method)
    x = np.array([[1, 1, 1, 5000], [np.nan, 1, 1, -5000]], np.float16)
    np.testing.assert_array_equal(
        Trainer(linear(), sgd(2), settings, 1, [COUNTS]).run({"x": x})[COUNTS], [[7, 1], [13, 3]]
    )


def test_gradients_of_zero_do_not_make_the_scale_infinite():
    trainer = Trainer(linear(), sgd(2**39), automatic(), 3, [SCALE])
    np.testing.assert_array_equal(trainer.run({"x": np.zeros((3, 4), np.float16)})[SCALE], [2**39, 2**40, 2**39])


def test_a_checkpoint_keeps_the_factor_and_its_place_in_the_period(tmp_path):
    inputs = {"x": np.ones(4, np.float16)}
    proto, scales = None, []
    for _ in range(4):
        trainer = Trainer(linear(), sgd(1), automatic(updatePeriod=2), 1, [SCALE], proto=proto)
        scales.append(trainer.run(inputs)[SCALE])
        trainer.session.modelToHost(proto := str(tmp_path / "model.onnx"))
    assert scales == [1, 2, 2, 4]


@pytest.mark.parametrize("const", [True, False])
@pytest.mark.parametrize(("float32", "expected"), [(True, 2**15), (False, 65504 / 4)])
def test_only_a_float32_scale_can_exceed_float16(float32, expected, const):
    settings = options(ensureFp32LossScaleTensor=float32)
    trainer = Trainer(linear(popart.ReductionType.Mean), sgd(2**17, const), settings, 1, ["Gradient___w"])
    np.testing.assert_array_equal(trainer.run({"x": np.ones(4, np.float16)})["Gradient___w"], expected)


@pytest.mark.parametrize("const", [True, False])
@pytest.mark.parametrize("scale", [2**18, 2**-30])
def test_a_scale_beyond_float16_changes_no_update(scale, const):
    def optimizer(rate):
        return popart.SGD({"defaultLearningRate": (rate, False), "lossScaling": (scale, const)})

    trainer, inputs = Trainer(linear(popart.ReductionType.Mean), optimizer(1)), {"x": np.ones(4, np.float16)}
    start = trainer.state()["w"].copy()
    trainer.run(inputs)
    trainer.session.updateOptimizerFromHost(optimizer(2))
    trainer.run(inputs)
    np.testing.assert_array_equal(start - trainer.state()["w"], (1 + 2) / 4)


@pytest.mark.parametrize(
    ("model", "optimizer", "settings", "message"),
    [
        (linear(), None, automatic(), "Only compatible when doing training"),
        (linear(), sgd(2, const=True), automatic(), "must have non-const loss scaling"),
        (quadratic(), sgd(2), automatic(), "No tracked gradient tensors of type fp16"),
        (linear(), sgd(2), automatic(binEdgeLocation=2), "'binEdgeLocation'. 2.0 is not in"),
        (linear(), sgd(2), automatic(thresholdUpperCountProportion=-1), "'thresholdUpperCountProportion'"),
        (linear(), sgd(2), automatic(updatePeriod=0), "'updatePeriod'"),
        (linear(), sgd(2), automatic(toTrackTensors=["w"]), "toTrackTensors must name tensors exactly when"),
    ],
)
def test_automatic_scaling_is_refused_where_it_cannot_work(model, optimizer, settings, message):
    with pytest.raises(popart.popart_exception, match=message):
        Trainer(model, optimizer, settings, anchors=[model.loss])
