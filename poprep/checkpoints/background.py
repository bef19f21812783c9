"""Finishing a save on a thread, and making sure that its failure is heard of.

The thread only writes: every message between ranks is sent before it starts, or by whoever waits for it.
"""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress

from ipusim.errors import popart_exception
from ipusim.site import callers
from poprep.job.agreement import agree, exchange
from poprep.job.distribution import Distribution
from poprep.job.together import jointly
from poprep_collectives.job import abort
from poprep_collectives.launcher import current_launch

Finish = Callable[[], list[str]]
"""The rest of a save. It returns warnings."""


class BackgroundSave:
    """What `save_checkpoint(..., wait=False)` returns."""

    def __init__(self, distribution: Distribution) -> None:
        self._distribution = distribution

    def wait(self) -> None:
        """Return once the file is on disk, or raise the error that stopped it. Every rank must call this."""
        call = "waiting for a background save"
        agree(self._distribution, call)
        settle(self._distribution, call)


class _Writing(threading.Thread):
    def __init__(self, path: str, finish: Finish) -> None:
        super().__init__(name="poprep-save", daemon=False)  # Python waits for it before it exits.
        self.path, self._finish = path, finish
        self.error: BaseException | None = None
        self.warnings: list[str] = []

    def run(self) -> None:
        try:
            self.warnings = self._finish()
        except BaseException as error:
            self.error = error


_unreported: list[_Writing] = []


def start(path: str, finish: Finish) -> None:
    """Call `finish`, which completes the file `path`, on a thread."""
    thread = _Writing(path, finish)
    thread.start()
    _unreported.append(thread)


def join() -> None:
    """Wait until this process is writing nothing in the background. An error is kept for later."""
    if not isinstance(threading.current_thread(), _Writing):
        for thread in list(_unreported):
            thread.join()


def settle(distribution: Distribution, call: str) -> None:
    """Wait for earlier background saves, and give their errors and warnings on every rank."""
    conclude(distribution, call, _outcomes)


def conclude(distribution: Distribution, call: str, finish: Finish) -> None:
    """Call `finish`, and give every rank's errors and warnings on all of them."""
    for messages in exchange(distribution, jointly(distribution, call, finish), call).values():
        for message in messages:
            warn(message)


def warn(message: str) -> None:
    """Warn, and blame the line of the user's program that called into this package."""
    modules = [module.rpartition(".")[0] for module, _ in callers()]
    levels = (level for level, package in enumerate(modules, 1) if package != __package__)
    warnings.warn(message, stacklevel=next(levels, 1))


def _outcomes() -> list[str]:
    messages = []
    for thread in list(_unreported):
        thread.join()
        with suppress(ValueError):  # Another of the user's threads has reported it.
            _unreported.remove(thread)
            if thread.error:
                raise popart_exception(
                    f"The background save of '{thread.path}' failed. {thread.error}"
                ) from thread.error
            messages += thread.warnings
    return messages


@atexit.register
def _report_at_exit() -> None:
    """A scheduler must see that the job's last checkpoint is missing, and only `os._exit` can still set the status."""
    try:
        for message in _outcomes():
            warn(message)
    except popart_exception as error:
        if current_launch().size > 1:
            abort(f"{error}\n")
        logging.shutdown()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        print(f"poprep: {error}", file=sys.stderr, flush=True)
        os._exit(1)


os.register_at_fork(after_in_child=_unreported.clear)
