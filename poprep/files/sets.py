"""Replacing several files as one: a head, such as an index or an ONNX model, and the parts that it names."""

from __future__ import annotations

import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from poprep.files.atomic import make_ready, replacing


@contextmanager
def replacing_set(
    head: Path, parts: Collection[Path], write_head: Callable[[Mapping[Path, Path]], object], like: Path
) -> Iterator[dict[Path, Path]]:
    """Give the block a temporary path for each part. After a kill, `head` names only old parts or only new ones.

    `write_head` must replace `head`. It is told under which path each part is to be found, and is called twice: the
    new parts first get interim names, so that the head does not name the old ones while those are being replaced.
    A part that does not exist yet gets the permissions of the file `like`.
    """
    prefix = f"interim-{zlib.crc32(os.fsencode(os.path.realpath(head))):08x}-"
    interim = {part: part.with_name(f"{prefix}{secrets.token_hex(4)}{part.suffix}") for part in parts}
    with ExitStack() as stack:
        temporaries = {part: stack.enter_context(replacing(part, make_folders=True, like=like)) for part in parts}
        yield temporaries
        old_head = _inode(head)
        try:
            for part, temporary in temporaries.items():
                _duplicate(temporary, interim[part], like=part if part.exists() else like)
            write_head(interim)
        except BaseException:
            for path in interim.values() if _inode(head) == old_head else ():
                path.unlink(missing_ok=True)
            raise
    write_head({part: part for part in parts})
    kept = {part.name for part in parts}  # A run that resumed after a kill goes on with the interim names.
    for folder in {part.parent for part in parts}:
        for path in folder.glob(f"{prefix}*"):
            if path.name not in kept:
                with suppress(OSError):
                    path.unlink()


def _duplicate(source: Path, target: Path, like: Path) -> None:
    make_ready(source, like)
    try:
        os.link(source, target)
    except OSError:  # The file system has no hard links.
        with replacing(target, like=source) as temporary:
            shutil.copyfile(source, temporary)


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None
