"""The expected step time against published measurements, and the fit of its constants.

python -m benchmarks.step_times                       # each published row, predicted from all the others
python -m benchmarks.step_times bert --size large --length 384 --batch 16384 --system bow-pod64
python -m benchmarks.step_times resnet50 --batch 1920 --system ipu-pod16
"""

import argparse
from collections.abc import Callable
from dataclasses import astuple, dataclass, fields
from functools import partial

import numpy as np
from scipy.optimize import least_squares

from benchmarks import planned_jobs as jobs
from ipusim.cost import CALIBRATION, Calibration

GOAL = 0.25

START = np.array(astuple(Calibration(1.5, 3.0, 1.5, 1000, 20e-6, 500e-6)))
"""Round guesses, which the fit is drawn towards: seven rows cannot settle six constants alone."""
PULL = 0.1
"""A constant that is e times its guess costs the fit as much as an error of 10% in one row."""
LEAST = np.array(astuple(Calibration(1, 1, 1, 1, 1e-9, 1e-9)))
"""Nothing is faster than its peak rate."""


@dataclass(frozen=True)
class Row:
    name: str
    build: Callable
    seconds: float
    """Published, for one step."""


def bert_row(size, system, samples_per_second, length=128, batch=65_536):
    build = partial(jobs.bert, size, length, batch, system)
    return Row(f"BERT-{size}, length {length}, batch {batch:,}, {system}", build, batch / samples_per_second)


def resnet_row(batch, system, samples_per_second):
    build = partial(jobs.resnet50, batch, system)
    return Row(f"ResNet-50, batch {batch:,}, {system}", build, batch / samples_per_second)


# From Graphcore's "Performance Results" pages, and the outputs stored in the notebook of PopXL's fifth tutorial.
ROWS = [
    bert_row("large", "bow-pod16", 5_179),
    bert_row("large", "bow-pod64", 19_353),
    bert_row("base", "bow-pod16", 16_391),
    resnet_row(1_920, "bow-pod16", 42_029),
    resnet_row(2_560, "bow-pod64", 145_287),
    Row("PopXL tutorial 5, training, ipu-pod16", partial(jobs.tutorial_training, "ipu-pod16"), 3.37e-3),
    Row("PopXL tutorial 5, inference, ipu-pod16", partial(jobs.tutorial_inference, "ipu-pod16"), 0.80e-3),
]


def step_seconds(report, constants):
    return report.expected_seconds(Calibration(*constants)) / report.batches


def linear_model(report):
    """The time is linear in the constants for as long as the same IPU is the slowest. Return its value and slopes."""
    at_start = step_seconds(report, START)
    slopes = [(step_seconds(report, START + step) - at_start) / step.sum() for step in np.diag(START / 100)]
    return at_start, slopes


def predicted(models, constants):
    at_start, slopes = map(np.array, zip(*models))
    return at_start + slopes @ (constants - START)


def fit(models, seconds, guesses=START):
    """Return the constants that minimise the rows' relative errors."""

    def residuals(logs):
        return np.concatenate([np.log(predicted(models, START * np.exp(logs)) / seconds), PULL * (logs - wanted)])

    wanted = np.log(guesses / START)
    return START * np.exp(least_squares(residuals, np.zeros(len(START)), bounds=(np.log(LEAST / START), np.inf)).x)


def other_guesses():
    """Each guess in turn a third and three times as large. They show how much a row's error owes to the guesses."""
    return [START * factor**chosen for factor in (1 / 3, 3) for chosen in np.eye(len(START))]


def main():
    reports = [row.build() for row in ROWS]
    models, seconds = [linear_model(report) for report in reports], np.array([row.seconds for row in ROWS])
    print(f"{'':<50}{'published':>12}{'lower bound':>13}{'fitted on all':>15}{'left out':>10}   other guesses")
    errors = []
    for index, (row, report) in enumerate(zip(ROWS, reports)):
        on_others = partial(fit, models[:index] + models[index + 1 :], np.delete(seconds, index))
        errors.append(step_seconds(report, on_others()) / row.seconds - 1)
        spread = [predicted(models, on_others(guesses))[index] / row.seconds - 1 for guesses in other_guesses()]
        bound, shipped = report.batch_seconds / row.seconds - 1, report.expected_batch_seconds / row.seconds - 1
        print(f"{row.name:<50}{1000 * row.seconds:>9,.2f} ms{bound:>+13.0%}{shipped:>+15.1%}", end="")
        print(f"{errors[-1]:>+10.1%}   {min(spread):+.0%} to {max(spread):+.0%}")
    print(f"\nThe largest leave-one-out error is {max(map(abs, errors)):.1%}. The goal is {GOAL:.0%}.\n")
    print(f"{'':<20}{'guess':>10}{'fitted':>10}{'shipped':>10}")
    for field, *values in zip(fields(Calibration), START, fit(models, seconds), astuple(CALIBRATION)):
        print(f"{field.name:<20}" + "".join(f"{value:>10.3g}" for value in values))


def predict(report, batch):
    print(report, end="\n\n")
    for name, seconds in (("expected", report.expected_batch_seconds), ("lower bound", report.batch_seconds)):
        print(f"{name:<12} {seconds:.4g} s a step, {batch / seconds:,.0f} samples/s")


def command_line():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models = parser.add_subparsers(dest="model")
    bert = models.add_parser("bert", help="predict BERT pre-training")
    bert.add_argument("--size", choices=jobs.BERT_SIZES, default="large")
    bert.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    for model, batch in ((bert, 65_536), (models.add_parser("resnet50", help="predict ResNet-50 training"), 1_920)):
        model.add_argument("--batch", type=int, default=batch, help="samples for each update, over all replicas")
        model.add_argument("--system", default="bow-pod16")
        model.add_argument("--micro-batch", type=int, help="by default as in Graphcore's configurations")
    arguments = vars(parser.parse_args())
    if not (model := arguments.pop("model")):
        return main()
    try:
        predict(getattr(jobs, model)(**arguments), arguments["batch"])
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    command_line()
