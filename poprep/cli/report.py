"""Show what a program would need on a system of IPUs: memory, traffic and estimated time.

Name a FILE (a saved executable, or a report.json), or give a COMMAND after --. The command runs without its weights
until it makes its first session, and is stopped there.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil

from poprep.cli._text import whole_number
from poprep.reports.command import figures_of_command, popdist_variables
from poprep.reports.comparison import comparison_table
from poprep.reports.saved import figures_of_file, output_paths
from poprep.reports.systems import chosen_system
from poprep.reports.text import as_text, table_as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `poprep report`."""
    parser.usage = "%(prog)s FILE [options]\n       %(prog)s [options] -- COMMAND ..."
    parser.add_argument(
        "--system",
        help="bow-pod64, ipu-pod16, c600 or the like, or a JSON file of your own; by default one that the job fits in",
    )
    parser.add_argument(
        "--replicas", "--num-replicas", type=whole_number, metavar="N", help="as poprun's --num-replicas"
    )
    parser.add_argument("--ipus-per-replica", type=whole_number, metavar="N", help="as poprun's option of that name")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--json", action="store_true", help="print every figure as JSON instead of the table")
    shown.add_argument("--against", metavar="FILE", help="print this report and that of FILE side by side")
    parser.add_argument("--html", metavar="PATH", help="also write the page with pictures")
    parser.add_argument("--svg", metavar="PATH", help="also write one picture with the main figures")
    parser.add_argument("--trace", metavar="PATH", help="also write the timeline, for Perfetto")
    # Only REMAINDER keeps the `--` that tells a command from a file.
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(parser=parser)


def run(arguments: argparse.Namespace) -> int:
    """Print the report, and write the files that were asked for."""
    file, command = _file_or_command(arguments)
    system = chosen_system(arguments.system) if arguments.system else None
    outputs = output_paths({form: getattr(arguments, form) for form in ("html", "svg", "trace")})
    other = None if arguments.against is None else figures_of_file(arguments.against, system, {})
    if command:
        variables = popdist_variables(arguments.replicas, arguments.ipus_per_replica, system)
        figures = figures_of_command(command, system, outputs, variables)
    else:
        figures = figures_of_file(file, system, outputs)
    if other:
        names = [figures["name"] if command else file, arguments.against]
        print(table_as_text(comparison_table(figures, other, names)))
    else:
        print(json.dumps(figures, indent=1) if arguments.json else as_text(figures))
    return 0


def _file_or_command(arguments: argparse.Namespace) -> tuple[str, list[str]]:
    """Return one of the two, and leave the other empty. Options that follow a file are added to `arguments`."""
    parser, words = arguments.parser, arguments.words
    if words in ([], ["--"]):
        parser.error("name a FILE, or give a command after --, as in: poprep report -- python train.py")
    if words[0] == "--":
        if len(words) > 2 or not _is_data(words[1]):
            return "", words[1:]
        words = words[1:]
    _, unknown = parser.parse_known_args(words[1:], arguments)
    if extra := [*unknown, *arguments.words]:
        parser.error(f"unexpected {extra[0]!r} after {words[0]!r}. Put -- before a command, or --against before a file")
    if arguments.replicas or arguments.ipus_per_replica:
        parser.error("--replicas and --ipus-per-replica are for a command. A saved file has its own")
    return words[0], []


def _is_data(word: str) -> bool:
    """`--` may also stand before a file whose name starts with a hyphen."""
    return os.path.exists(word) and not shutil.which(os.path.abspath(word)) and not word.endswith((".py", ".sh"))
