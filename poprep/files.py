"""Writing files so that a kill never damages one, and so that a job writes each of them once."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ipusim.errors import popart_exception
from poprep.session.agreement import agree, exchange
from poprep.session.distribution import Distribution


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give the block a temporary path to write. It replaces `path` once the block has ended and it is on disk."""
    target = Path(os.path.realpath(path))  # A link keeps pointing at the file.
    temporary = target.parent / f".{target.name[:40]}.{secrets.token_hex(4)}.partial"
    try:
        try:
            yield temporary
            _sync(temporary)
            if target.exists():
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
        _sync(target.parent)
    except OSError as error:
        raise popart_exception(
            f"Failed to open file {os.fspath(path)} and write it: {error.strerror or error}. "
            "Check that its folder exists, can be written to and has room."
        ) from None


def write_once(distribution: Distribution, call: str, write: Callable[[], object]) -> None:
    """Call `write` on the ranks that write files. A spread job's other ranks wait for it, and share its failure."""
    if distribution.mode != "spread":
        write()
        return
    agree(distribution, call)
    if distribution.writes_files:
        try:
            write()
        except Exception as error:
            exchange(distribution, str(error) or repr(error))
            raise
    if failure := exchange(distribution, "")[0]:
        raise popart_exception(failure)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
