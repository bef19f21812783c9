import numpy as np
import pytest

import popart
from tests.poprep.compiler.training.sessions import Model, Trainer


@pytest.mark.parametrize(
    ("dtype", "trains", "expected"),
    [
        (np.float16, True, -np.log(np.exp(-11) + 1e-7)),
        (np.float16, False, -np.log(6.104e-5)),
        (np.float32, True, -np.log(np.exp(-11) + 1e-7)),
        (np.float32, False, 11),
    ],
)
def test_only_training_fuses_a_softmax_with_its_loss(dtype, trains, expected):
    builder = popart.Builder()
    logits = builder.addInitializedInputTensor(np.array([[0, -11]], dtype), "w")
    labels = builder.addInputTensor("INT32", [1], "labels")
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([logits]), labels])
    trainer = Trainer(Model(builder, loss, {}), popart.ConstSGD(0.1) if trains else None, anchors=[loss])
    value = trainer.run({"labels": np.ones(1, np.int32)})[loss]
    np.testing.assert_allclose(value, expected, atol=0.01 if dtype == np.float16 else 1e-4)


def test_a_loss_that_is_only_anchored_is_not_fused():
    builder = popart.Builder()
    logits = builder.addInitializedInputTensor(np.array([[0, -11]], np.float16), "w")
    labels = builder.addInputTensor("INT32", [1], "labels")
    watched = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([logits]), labels])
    model = Model(builder, builder.aiGraphcore.l1loss([logits], 1.0), {})
    value = Trainer(model, popart.ConstSGD(0.1), anchors=[watched]).run({"labels": np.ones(1, np.int32)})[watched]
    np.testing.assert_allclose(value, -np.log(6.104e-5), atol=0.01)
