"""The report on BERT-large pre-training, beside a published measurement that no constant was fitted to.

    python -m benchmarks.bert_estimate [FOLDER] [--svg docs/report.svg]

The job is sequences of 128 tokens in a batch of 65,536, on 16 replicas of 4 pipelined IPUs, in float16 with Lamb.
"""

import argparse
from pathlib import Path

from benchmarks.planned_jobs import bert

BATCH = 65_536
PUBLISHED_SECONDS = 3.72  # A step, in the Graphcore tutorial of EPCC's Edinburgh International Data Facility.


def main(folder=None, svg=None):
    report = bert("large", 128, BATCH, "bow-pod64")
    print(report, end="\n\n")
    times = {"lower bound": report.step_seconds, "expected": report.expected_step_seconds}
    for name, seconds in {**times, "published": PUBLISHED_SECONDS}.items():
        print(f"{name:<12} {seconds:.2f} s a step, {round(BATCH / seconds, -2):,.0f} samples/s")
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        report.to_html(folder / "report.html")
        report.to_trace(folder / "trace.json")
    if svg:
        report.to_svg(svg)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="write report.html and trace.json there")
    parser.add_argument("--svg", metavar="PATH", help="write the report's picture")
    main(**vars(parser.parse_args()))
