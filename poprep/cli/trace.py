"""Record every op of some runs of a program, and print the likely mistakes.

The COMMAND after -- runs to its end, unchanged, and may start with mpirun or poprun. Runs are counted from 1 over all
its sessions. `poprep diff` finds the first difference between two traces.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import sys
from functools import partial

from ipusim.errors import popart_exception
from poprep.cli._text import file_name, whole_number
from poprep.files.atomic import scratch_beside, writable_path
from poprep.files.container import check_replaceable
from poprep.reports.command import run_command
from poprep.reports.wording import counted
from poprep.tracing.traces import load_trace
from poprep.tracing.watching import BUDGET_MB
from poprep_collectives.settings import TRACE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.usage = "%(prog)s -o FILE [options] -- COMMAND ..."
    parser.add_argument(
        "-o", "--output", type=file_name, required=True, metavar="FILE", help="where to write the trace"
    )
    parser.add_argument("--runs", type=_runs, default="1-10", help="one run or a range, as in 3-4 (default: 1-10)")
    parser.add_argument(
        "--only", action="append", metavar="PATTERN", help="record only these tensors or modules; may be repeated"
    )
    parser.add_argument(
        "--budget-mb",
        type=partial(whole_number, least=0),
        default=BUDGET_MB,
        metavar="N",
        help=f"the MiB of values to keep (default: {BUDGET_MB})",
    )
    parser.add_argument("--html", type=file_name, metavar="PATH", help="also write the page")
    parser.add_argument("words", nargs="+", metavar="COMMAND", help="the program and its arguments")


def run(arguments: argparse.Namespace) -> int:
    """Run the program, and return its exit status."""
    first, last = arguments.runs
    # Now, because a refusal after the program's end would lose its trace.
    if arguments.output.is_dir():
        raise popart_exception(f"'{arguments.output}' is a folder. Name a file, such as '{arguments.output}/trace.h5'.")
    check_replaceable(writable_path(arguments.output), "trace")
    # The program writes beside the file, so an older trace of that name is never taken for its own.
    with scratch_beside(arguments.output) as scratch:
        request = {
            "path": str(scratch),
            "first": first,
            "last": last,
            "only": arguments.only,
            "budget_mb": arguments.budget_mb,
        }
        status = run_command(arguments.words, {TRACE.name: json.dumps(request)})
        if not (scratch.exists() and scratch.stat().st_size):
            raise popart_exception(
                f"`{shlex.join(arguments.words)}` ended with status {status} before it finished run {first} of a "
                "session, so there is no trace. Choose earlier --runs, or a command that gets that far."
            )
        trace = load_trace(scratch)
    trace.save(arguments.output)
    if arguments.html:
        trace.to_html(arguments.html)
    runs, findings = counted(len(trace.runs), "run"), counted(len(trace.findings()), "finding")
    print(*trace.findings(), f"Traced {runs} into {arguments.output}, with {findings}.", sep="\n", file=sys.stderr)
    return status if status >= 0 else 128 - status


def _runs(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise argparse.ArgumentTypeError(f"expected a run or a range of runs from 1, as in 3 or 3-4, but got {text!r}")
    return int(match[1]), int(match[2] or match[1])
