import numpy as np

from ipusim.ops.loss import nll_loss
from tests.ipusim.ops.harness import Case, In

PROBABILITIES, LABELS = In((6, 4), 0.1, 1), In((6,), 0, 4, np.int32)

CASES = [
    Case(
        lambda x, labels: nll_loss(x, labels, "mean"),
        lambda x, labels: -np.log(x[np.arange(6), labels]).mean(),
        [PROBABILITIES, LABELS],
        "nll",
    ),
    Case(
        lambda x, labels: nll_loss(x, labels, "mean", ignore_index=1),
        lambda x, labels: -np.log(x[np.arange(6), labels])[labels != 1].mean(),
        [PROBABILITIES, LABELS],
        "nll with an ignored class",
    ),
]
