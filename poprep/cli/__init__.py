"""The `poprep` command.

Each public module of this package is a subcommand. Its docstring is the help, `add_arguments(parser)` declares its
arguments, and `run(arguments)` returns the exit status. Refused input gives a message and status 2.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from ipusim.errors import popart_exception
from poprep.version import POPREP_VERSION


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default this process's, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="poprep", description="Work with poprep's checkpoints, executables, reports and traces."
    )
    parser.add_argument("--version", action="version", version=f"poprep {POPREP_VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in (found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")):
        module = importlib.import_module(f"{__name__}.{name}")
        text = module.__doc__ or ""
        command = commands.add_parser(name.replace("_", "-"), help=text.partition("\n")[0], description=text)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
    except popart_exception as error:
        print(f"poprep {arguments.command}: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
