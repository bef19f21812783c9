"""Show what a saved executable would need on a system of IPUs: memory, traffic and estimated time."""

from __future__ import annotations

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an executable, or the folder that compileAndExport wrote")
    parser.add_argument("--system", help="such as bow-pod64, ipu-pod16 or c600; by default one that the job fits in")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON instead of the table")
    parser.add_argument("--html", metavar="PATH", help="also write the page with pictures")
    parser.add_argument("--trace", metavar="PATH", help="also write the timeline, for Perfetto")


def run(arguments: argparse.Namespace) -> int:
    from poprep.reporting import Report
    from poprep.storage.executable_file import read_program

    report = Report(read_program(arguments.file), arguments.system, name=arguments.file)
    if arguments.html:
        report.to_html(arguments.html)
    if arguments.trace:
        report.to_trace(arguments.trace)
    print(json.dumps(report.to_dict(), indent=1) if arguments.json else report)
    return 0
