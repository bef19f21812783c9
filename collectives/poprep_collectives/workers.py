"""Keeping a data loader's workers alive while their parent deals with a scheduler's signal.

Schedulers and launchers signal every process of a job. If a worker died of that, PyTorch would raise in the parent,
before the parent had saved. Workers may start before the parent begins to watch for signals, so all are sheltered.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_POLL_SECONDS = 0.5


def shelter_worker() -> None:
    """In a child of `multiprocessing`, ignore those signals unless the parent sent them, and end with the parent."""
    import multiprocessing
    import subprocess

    parent = multiprocessing.parent_process()
    if parent is None or sys.platform != "linux":
        return

    def watch() -> None:
        # A handler would not be told who sent the signal. Waiting for a blocked signal tells.
        while parent.is_alive():
            received = signal.sigtimedwait(PREEMPTION_SIGNALS, _POLL_SECONDS)
            if received and received.si_pid == parent.pid and received.si_signo == signal.SIGTERM:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
    threading.Thread(target=watch, daemon=True).start()
    # The worker's own children would inherit the blocked signals, and `terminate()` could not end them.
    os.register_at_fork(after_in_child=_unblock)
    subprocess.Popen.__init__ = _unblocked(subprocess.Popen.__init__)  # type: ignore[method-assign]


def shelter_pytorch_workers() -> None:
    """Shelter every worker that a PyTorch DataLoader forks from now on. This process's PyTorch stays as it is."""
    os.register_at_fork(after_in_child=_hook_worker_start)


def _hook_worker_start() -> None:
    if handling := sys.modules.get("torch.utils.data._utils.signal_handling"):

        def set_handlers() -> None:
            sys.modules["torch"]._C._set_worker_signal_handlers()
            shelter_worker()

        vars(handling)["_set_worker_signal_handlers"] = set_handlers


def _unblock() -> set[Any]:
    return signal.pthread_sigmask(signal.SIG_UNBLOCK, PREEMPTION_SIGNALS)


def _unblocked(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        earlier = _unblock()
        try:
            function(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

    return call
