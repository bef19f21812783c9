"""Writing files so that a kill never damages one, and so that a failure on one rank is raised on all."""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ipusim.errors import popart_exception

FileName = str | os.PathLike[str]

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+:)/(?P<second_slash>/?)")
_PARTIAL = re.compile(r"\.(?P<target>.*)\.[0-9a-f]{8}\.partial", re.DOTALL)
_NAME_LENGTH = 40  # How much of a file's name its partial file repeats. The whole must stay within 255 bytes.
_IDLE_SECONDS = 600
_ACCESS_LIST = "system.posix_acl_access"


class DamagedFileError(popart_exception):
    """A file is truncated, fails a checksum, or is in no known format."""


def local_path(path: FileName) -> Path:
    """Return `path` with `~` expanded. A URL raises `popart_exception`."""
    text = os.fsdecode(path)
    # `Path("gs://bucket")` has lost one of the slashes, so that form is a URL too unless the folder "gs:" exists.
    if (url := _URL.match(text)) and (url["second_slash"] or not os.path.isdir(url["scheme"])):
        raise popart_exception(
            f"'{text}' is a URL, but only file paths work. Use a local or mounted folder, and copy files to and "
            "from remote storage with its own tools."
        )
    if "\0" in text:
        raise popart_exception(f"The path {text!r} has a NUL character, which no file name can have.")
    return Path(os.path.expanduser(text))


def writable_path(path: FileName) -> Path:
    """Like `local_path`, but also refuse a device, a pipe or a socket, which a new file must not replace."""
    target = local_path(path)
    if os.path.exists(target) and not (target.is_file() or target.is_dir()):
        raise popart_exception(f"'{target}' is a device, a pipe or a socket. Name a regular file to write.")
    return target


@contextmanager
def replacing(path: FileName, make_folders: bool = False, like: Path | None = None) -> Iterator[Path]:
    """Give the block a temporary path to write. It replaces `path` once the block has ended and it is on disk.

    `path` is checked by `writable_path`, and what killed writers left of it is removed first. A failure raises
    `popart_exception`, and leaves the old file as it was. The new file gets the permissions of the old one or, if
    there is none, of the file `like`.
    """
    target = Path(os.path.realpath(writable_path(path)))  # A link keeps pointing at the file.
    model = like if like and not target.is_file() else target
    with _writing(path, target, make_folders):
        with _partial_file(target, 0o600 if model.is_file() else 0o666) as temporary:
            yield temporary
            make_ready(temporary, model)
            os.replace(temporary, target)
        _sync(target.parent)


def write_text(path: FileName, text: str, make_folders: bool = False, like: Path | None = None) -> Path:
    """Write UTF-8 text through `replacing`, and return the file's path."""
    with replacing(path, make_folders, like) as temporary:
        temporary.write_text(text, encoding="utf-8")
    return local_path(path)


def make_ready(temporary: Path, like: Path) -> None:
    """Put a written file on disk, and open it to those who can use the file `like`, if that exists."""
    _sync(temporary)
    if not like.is_file():
        return
    status = like.stat()
    mode = stat.S_IMODE(status.st_mode)
    try:
        if temporary.stat().st_gid != status.st_gid:
            os.chown(temporary, -1, status.st_gid)
    except OSError:  # The writer is not in that group. Its own group gets no more than everybody has.
        mode &= ~0o070 | (mode & 0o007) << 3
    if sys.platform == "linux":
        with suppress(OSError):  # The file may have inherited an access list from its folder.
            os.removexattr(temporary, _ACCESS_LIST)
        with suppress(OSError):
            os.setxattr(temporary, _ACCESS_LIST, os.getxattr(like, _ACCESS_LIST))
    temporary.chmod(mode)


@contextmanager
def scratch_beside(path: FileName) -> Iterator[Path]:
    """Give the block a private path from which to make the file `path`. It is removed like a partial file."""
    target = Path(os.path.realpath(writable_path(path)))
    with _writing(path, target, make_folders=True), _partial_file(target, 0o600) as temporary:
        (folder := _scratch_folder(temporary)).mkdir(0o700)
        yield folder / target.name


@contextmanager
def scratch_for(temporary: Path) -> Iterator[Path]:
    """Give a path to a library that makes temporary files beside its output, and move the output to `temporary`.

    `temporary` comes from `replacing`. If the writer is killed, the library's files are removed together with it.
    """
    folder = _scratch_folder(temporary)
    folder.mkdir(0o700)
    yield folder / "file"
    shutil.copymode(temporary, folder / "file")
    os.replace(folder / "file", temporary)


def remove_leftovers(folder: Path, is_ours: Callable[[str], object]) -> None:
    """Delete the partial files of dead writers, which no longer hold their locks.

    Some network file systems have no locks, or none between hosts. So a partial file must also have been idle for ten
    minutes, unless locks work and `is_ours` accepts the name of the file that it was to become.
    """
    with suppress(OSError):
        for found in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):
            leftover = folder / found[0]
            with suppress(OSError), _opened(leftover, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW) as descriptor:
                is_unused = _lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB) and is_ours(found["target"])
                if is_unused or time.time() - os.fstat(descriptor).st_mtime > _IDLE_SECONDS:
                    _remove(leftover)


@contextmanager
def _writing(path: FileName, target: Path, make_folders: bool) -> Iterator[None]:
    """Prepare the folder of `target`, and word the block's `OSError` for the user, who called the file `path`."""
    try:
        if make_folders:
            target.parent.mkdir(parents=True, exist_ok=True)
        remove_leftovers(target.parent, lambda name: name == target.name[:_NAME_LENGTH])
        yield
    except OSError as error:
        raise popart_exception(
            f"Failed to open file {os.fsdecode(path)} and write it: {error.strerror or error}. "
            "Check that its folder exists, can be written to and has room."
        ) from None


@contextmanager
def _partial_file(target: Path, mode: int) -> Iterator[Path]:
    """Make an empty hidden file beside `target`, lock it for as long as the block runs, and then remove it."""
    while True:
        temporary = target.parent / f".{target.name[:_NAME_LENGTH]}.{secrets.token_hex(4)}.partial"
        with ExitStack() as stack:
            if target.parent.exists():  # Otherwise the block either makes the folder or fails.
                descriptor = stack.enter_context(_opened(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode))
                _lock(descriptor, fcntl.LOCK_EX)
                if not temporary.exists():  # Another writer took it for a leftover before it was locked.
                    continue
            stack.callback(_remove, temporary)
            yield temporary
            return


def _lock(descriptor: int, operation: int) -> bool:
    """Return False if the file system has no locks. Raise `BlockingIOError` if the lock is taken."""
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _scratch_folder(temporary: Path) -> Path:
    return temporary.with_suffix(".scratch")


def _remove(temporary: Path) -> None:
    shutil.rmtree(_scratch_folder(temporary), ignore_errors=True)
    temporary.unlink(missing_ok=True)


@contextmanager
def _opened(path: Path, flags: int, mode: int = 0o666) -> Iterator[int]:
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)
