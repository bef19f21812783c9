"""A launcher as a child process, and the promise that none of its job outlives it on this host."""

from __future__ import annotations

import signal
import subprocess
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from poprep_launch.errors import LaunchError

_GRACE_SECONDS = 3.0


@contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str], blocks_sigterm: bool = False, **streams: Any
) -> Iterator[subprocess.Popen]:
    """Start `command`. Unless it has succeeded when the block is left, end it and every process that it started."""
    # Ranks have sessions of their own and their workers get orphaned, so only the environment identifies them all.
    mark = f"POPREP_JOB_{uuid.uuid4().hex}"
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if blocks_sigterm else [])
    try:
        launcher = subprocess.Popen(command, env={**environment, mark: "1"}, **streams)
    except OSError as error:
        raise LaunchError(f"Cannot start {command[0]}: {error.strerror}.") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with launcher:
        try:
            yield launcher
        finally:
            if launcher.poll() != 0:
                _end(launcher, mark, signal.SIGINT if blocks_sigterm else signal.SIGTERM)


def _end(launcher: subprocess.Popen, mark: str, number: int) -> None:
    launcher.send_signal(number)  # Only the launcher can reach the ranks on other hosts.
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(_GRACE_SECONDS)
    deadline = time.monotonic() + _GRACE_SECONDS
    while (survivors := _marked(mark)) and time.monotonic() < deadline:
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.01)


def _marked(mark: str) -> list[psutil.Process]:
    return [process for process in psutil.process_iter(["environ"]) if mark in (process.info["environ"] or ())]
