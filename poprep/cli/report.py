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
    from poprep.storage.container import Container
    from poprep.storage.executable_file import EXECUTABLE_NAME, located, read_program

    program = read_program(arguments.file)
    with Container(located(arguments.file, EXECUTABLE_NAME), "executable") as container:
        version = (container.manifest["metadata"] or {}).get("ipu_version", 2)
    report = Report(program, arguments.system, name=arguments.file, architecture=f"ipu{version}")
    if arguments.html:
        report.to_html(arguments.html)
    if arguments.trace:
        report.to_trace(arguments.trace)
    print(json.dumps(report.to_dict(), indent=1) if arguments.json else report)
    return 0
