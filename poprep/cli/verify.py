"""Search files of any format, or the checkpoints in a CheckpointManager's folder, for damage.

Checkpoints, executables, .npz and torch.save files have checksums. Of the others, only the structure is checked.
The status is 1 if a file is damaged, or else 2 if one could not be checked, and otherwise 0.
"""

from __future__ import annotations

import argparse
import sys
from itertools import chain
from pathlib import Path

from ipusim.errors import popart_exception
from poprep.checkpoints.folder import numbered_files
from poprep.checkpoints.interchange import open_tensors
from poprep.checkpoints.locating import located, stored_format
from poprep.cli._text import file_name, progress
from poprep.files.atomic import DamagedFileError
from poprep.files.container import Container
from poprep.files.formats import format_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("files", nargs="+", type=file_name, metavar="PATH")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    failures = set()
    for path in chain.from_iterable(map(_files_at, arguments.files)):
        try:
            print(f"{path}: OK, {_verified(path)}")
        except popart_exception as error:
            print(error, file=sys.stderr)
            failures.add(1 if isinstance(error, DamagedFileError) else 2)
    return min(failures, default=0)


def _verified(path: Path) -> str:
    """Raise unless the file is sound, and say what it is."""
    if (format := stored_format(path := located(path))) == "checkpoint":
        with Container(path) as container, progress(path.name, container.size) as advance:
            container.verify(advance)
        return f"a sound {container.manifest['kind']} of {container.size:,} bytes"
    with open_tensors(path) as source:
        source.confirm(source.scan(0, 1))
        has_checksums = format_in(path) == "zip"
        return f"a sound {format} file of {len(source):,} tensors{'' if has_checksums else ', without checksums'}"


def _files_at(path: Path) -> list[Path]:
    """A folder without a manager's checkpoints stands for itself."""
    files = numbered_files(path) if path.is_dir() else []
    return [file for _, file in files] or [path]
