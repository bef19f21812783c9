"""Arguments and output that subcommands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from ipusim.errors import popart_exception
from poprep.files.atomic import local_path

PROGRESS_DELAY = 1.0


def file_name(text: str) -> Path:
    """Parse an argument that names a file."""
    try:
        return local_path(text)
    except popart_exception as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def whole_number(text: str, least: int = 1) -> int:
    """Parse an argument that counts something."""
    if not text.strip().isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, but got {text!r}")
    return int(text)


@contextmanager
def progress(label: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Give the block a function to call with the bytes done. After a second, a terminal shows them as a bar."""
    with tqdm(
        desc=label, total=total_bytes, unit="B", unit_scale=True, delay=PROGRESS_DELAY, leave=False, disable=None
    ) as bar:
        yield bar.update


def shown(name: str) -> str:
    """A name as it is, unless a terminal would hide it or obey it."""
    return name if name.isprintable() and name.strip() == name != "" else ascii(name)
