"""Write an empty library where an application's `make` would put its C++ ops.

The application can then load it, and its ops come from their Python definitions. A file that exists is left as it is.
"""

from __future__ import annotations

import argparse

from ipusim.errors import popart_exception
from poprep.addons.library import write_empty_library
from poprep.cli._text import file_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("files", nargs="+", type=file_name, metavar="PATH")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    if folder := next((path for path in arguments.files if path.is_dir()), None):
        raise popart_exception(f"'{folder}' is a folder. Name the library itself, such as '{folder}/custom_ops.so'.")
    for path in arguments.files:
        if path.exists():
            print(f"{path}: exists, and was left as it is. If it does not load, delete it and run this again.")
        else:
            write_empty_library(path)
            print(f"{path}: written")
    return 0
