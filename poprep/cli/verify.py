"""Compare every checksum of checkpoints, executables, or the checkpoints in a CheckpointManager's folder.

The status is 0 if all the files are sound, and 1 otherwise.
"""

from __future__ import annotations

import argparse
import sys
from itertools import chain
from pathlib import Path

from ipusim.errors import popart_exception
from poprep.cli._text import file_name, progress
from poprep.storage.container import Container
from poprep.storage.folder import numbered_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("files", nargs="+", type=file_name, metavar="PATH")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    status = 0
    for path in chain.from_iterable(map(_files_at, arguments.files)):
        try:
            with Container(path) as container, progress(path.name, container.size) as advance:
                container.verify(advance)
        except popart_exception as error:
            print(error, file=sys.stderr)
            status = 1
        else:
            print(f"{path}: OK, a sound {container.manifest['kind']} of {container.size:,} bytes")
    return status


def _files_at(path: Path) -> list[Path]:
    """A folder without checkpoints stands for itself, so that it is reported rather than passed."""
    files = numbered_files(path) if path.is_dir() else []
    return [file for _, file in files] or [path]
