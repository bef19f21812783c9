"""Every anchor type, on every kind of tensor, across pipelining, accumulation and replication."""

import numpy as np
import pytest

import popart
from tests.poprep.compiler.training.sessions import Model, Trainer, options, pipelined, quadratic, quadratic_inputs

BATCHES, RATE, SCALE = 4, 0.25, 2
TYPES = {"All": ["All"], "EveryN": ["EveryN", 2], "Final": ["Final"], "Sum": ["Sum"]}


def two_stages():
    """y = w * x on one IPU, and its sum on the next. All values are exact in float32."""
    builder = popart.Builder()
    x, w = builder.addInputTensor("FLOAT", [3], "x"), builder.addInitializedInputTensor(np.ones(3, np.float32), "w")
    with builder.virtualGraph(0):
        y = builder.aiOnnx.mul([w, x])
    with builder.virtualGraph(1):
        loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    return Model(builder, loss, {}), y


def every_micro_batch(x, w, pipelining, accumulation):
    """Return each tensor as (batches, micro-batches, replicas, 3), and the trained weight."""
    versions = np.concatenate([[w], w - RATE * x.sum((1, 2)).cumsum(0)])[:, None, None]
    read = versions[np.maximum(np.arange(BATCHES) - (2 if pipelining and not accumulation else 0), 0)]
    tensors = {
        "x": x,
        "y": read * x,
        "w": versions[:-1] if accumulation else versions[1:],
        "Gradient___w": SCALE * x,
        "Gradient___x": SCALE * versions[:-1],  # The backward pass reads the variable, which is never stale.
        "scaledLearningRate0___default___FLOAT": RATE / SCALE,
    } | ({"Accum___w": SCALE * x.cumsum(1)} if accumulation else {})
    return {name: np.broadcast_to(value, x.shape) for name, value in tensors.items()}, versions[-1, 0, 0]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("accumulation", [None, 3])
@pytest.mark.parametrize("pipelining", [False, True])
@pytest.mark.parametrize("kind", TYPES)
def test_anchors(kind, pipelining, accumulation, replicas):
    model, y = two_stages()
    leading, w = (BATCHES, accumulation or 1, replicas), np.ones(3)
    names = {
        name: y if name == "y" else name for name in every_micro_batch(np.ones((*leading, 3)), w, 0, accumulation)[0]
    }
    anchors = dict.fromkeys(names.values(), popart.AnchorReturnType(*TYPES[kind]))
    optimizer = popart.SGD({"defaultLearningRate": (RATE, False), "lossScaling": (SCALE, True)})
    settings = pipelined(replicas, accumulation, enablePipelining=pipelining)
    if kind == "EveryN" and pipelining:
        with pytest.raises(popart.popart_exception, match="EVERYN is not valid for pipelined models"):
            Trainer(model, optimizer, settings, BATCHES, anchors, ipus=2)
        return
    trainer = Trainer(model, optimizer, settings, BATCHES, anchors, ipus=2)
    for x in np.random.default_rng(0).integers(-8, 8, (2, *leading, 3)).astype(np.float32):  # Sums restart in each run.
        arrays = trainer.run({"x": x})
        tensors, w = every_micro_batch(x, w, pipelining, accumulation)
        for name, value in tensors.items():
            flat = value.reshape(-1, replicas, 3)
            final = {"w": np.broadcast_to(w, (replicas, 3)), "Accum___w": 0 * flat[-1]}.get(name, flat[-1])
            every_second = flat[1::2].reshape(BATCHES // 2, *leading[1:], 3)
            expected = {"All": value, "EveryN": every_second, "Final": final, "Sum": flat.sum(0)}[kind].squeeze()
            expected = expected[..., 0] if name.startswith("scaled") else expected
            np.testing.assert_array_equal(arrays[names[name]], expected.astype(np.float32), name, strict=True)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    ("kind", "pipelining"), [(k, p) for k in TYPES for p in (False, True) if (k, p) != ("EveryN", True)]
)
def test_anchors_of_an_inference_session(kind, pipelining, replicas):
    model, y = two_stages()
    anchors = dict.fromkeys([y, model.loss], popart.AnchorReturnType(*TYPES[kind]))
    x = np.arange(BATCHES * replicas * 3, dtype=np.float32).reshape(BATCHES, replicas, 3)
    arrays = Trainer(model, None, pipelined(replicas, enablePipelining=pipelining), BATCHES, anchors, 2).run({"x": x})
    expected = {"All": x, "EveryN": x[1::2], "Final": x[-1], "Sum": x.sum(0)}[kind].squeeze()
    np.testing.assert_array_equal(arrays[y], expected, strict=True)
    np.testing.assert_array_equal(arrays[model.loss], expected.sum(-1))


def test_what_the_update_makes_is_repeated_for_each_micro_batch():
    model, inputs = quadratic(), quadratic_inputs(2, 3)
    optimizer = popart.Adam({}, clip_norm_settings=[popart.ClipNormSettings(["b"], 1)])
    arrays = Trainer(model, optimizer, options(accumulation=3), 2, ["GlobalNorm___0", "b", "Step___b"]).run(inputs)
    norms = np.linalg.norm((arrays["b"] * inputs["xb"] ** 2).sum(1), axis=-1)
    np.testing.assert_allclose(arrays["GlobalNorm___0"], np.repeat(norms[:, None], 3, 1), rtol=1e-6)
    np.testing.assert_array_equal(arrays["Step___b"], [[0, 0, 0], [1, 1, 1]])


def test_an_input_that_no_anchor_needs_is_not_streamed():
    model = quadratic()
    assert list(Trainer(model, None, anchors=["Mul:0"]).program.streams) == ["xa", "anchor:Mul:0"]


def test_an_unknown_anchor_is_refused_with_a_suggestion():
    with pytest.raises(popart.popart_exception, match=r"^Anchor tensor `Gradient__a'.*Did you mean 'Gradient___a'"):
        Trainer(quadratic(), popart.ConstSGD(0.1), anchors=["Gradient__a"])


@pytest.mark.parametrize(("loss", "message"), [("Mul:0", "must be a scalar"), ("lost", "Could not find loss tensor")])
def test_a_bad_loss_is_refused(loss, message):
    with pytest.raises(popart.popart_exception, match=message):
        Trainer(Model(quadratic().builder, loss, {}), popart.ConstSGD(0.1))
