"""PyTorch models under PopTorch, against plain PyTorch on the whole global batch with fused AdamW."""

import statistics
import sys

import numpy as np

from benchmarks.sizes import cases
from benchmarks.targets import report
from benchmarks.torch_models import MODELS
from benchmarks.worker import Contender, measure


def compare(name):
    """Print one row, and return its ratio of times."""
    spec, forms = MODELS[name], ("flat", "poptorch")
    contenders = {form: Contender("models", "mlp", {"name": name, "form": form}) for form in (*forms, "pieces")}
    flat, ours = measure({form: contenders[form] for form in forms}, rounds=3).values()
    reference = measure({"": contenders["pieces"]}, rounds=1)[""] if spec.averages_over_batch else flat
    print(f"{spec.title}, {' x '.join(map(str, spec.layout))}: PyTorch {flat.seconds:.3f} s, {flat.megabytes:.0f} MB")
    np.testing.assert_allclose(ours.losses, reference.losses, rtol=2e-2 if spec.averages_over_batch else 1e-3)
    report(f"{name}: time against PyTorch", ours.seconds / flat.seconds, at_most=1.25)
    report(f"{name}: memory against PyTorch", ours.megabytes / flat.megabytes, at_most=1.3)
    return ours.seconds / flat.seconds


def main(names=MODELS):
    report("the geometric mean of the times", statistics.geometric_mean(map(compare, cases(names))), at_most=1)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
