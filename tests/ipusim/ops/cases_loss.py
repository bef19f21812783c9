import numpy as np

from ipusim.ops.loss import l1_loss, nll_loss
from ipusim.ops.softmax import Softmax
from tests.ipusim.ops.harness import Case, In, onnxruntime_op

PROBABILITIES, LABELS = In((6, 4), 0.1, 1), In((6,), 0, 4, np.int32)

CASES = [
    Case(
        lambda x, labels: nll_loss(x, labels, "mean"),
        lambda x, labels: -np.log(x[np.arange(6), labels]).mean(),
        [PROBABILITIES, LABELS],
        "nll",
    ),
    Case(
        lambda x, labels: nll_loss(x, labels, "none", fused=True),
        lambda x, labels: -np.log(x[np.arange(6), labels] + 1e-7),
        [PROBABILITIES, LABELS],
        "fused nll",
    ),
    Case(
        lambda x, labels: nll_loss(x, labels, "mean", ignore_index=1),
        lambda x, labels: -np.log(x[np.arange(6), labels])[labels != 1].mean(),
        [PROBABILITIES, LABELS],
        "nll with an ignored class",
    ),
    Case(
        lambda x, labels: nll_loss(Softmax(1)(x), labels, "none", ignore_index=2),
        onnxruntime_op("SoftmaxCrossEntropyLoss", reduction="none", ignore_index=2),
        [(6, 4), In((6,), 0, 4, np.int64)],
        "nll of a softmax",
    ),
    Case(
        lambda x, labels, weights: nll_loss(x, labels, "mean", 1, True, weights),
        onnxruntime_op("NegativeLogLikelihoodLoss", ignore_index=1),
        [(6, 4), In((6,), 0, 4, np.int64), In((4,), 0.5, 2)],
        "nll with class weights",
    ),
    Case(lambda x: l1_loss(x, 0.1, "sum"), lambda x: 0.1 * np.abs(x).sum(), [(3, 5)], "l1"),
]
