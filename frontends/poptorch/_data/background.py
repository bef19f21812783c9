"""Iterating over a dataset in another process, a few batches ahead.

The worker sends (epoch, kind, payload) while it has credit. The consumer answers each with one credit and the epoch
that it wants. Both block on the pipe, so a worker that is ahead costs nothing.
"""

from __future__ import annotations

import itertools
import multiprocessing
import multiprocessing.util
import signal
import sys
import traceback
from contextlib import suppress
from typing import Any

import torch

from poprep_collectives.workers import PREEMPTION_SIGNALS, shelter_worker
from poptorch._data.rebatching import rebatched
from poptorch._logging import logger
from poptorch._options.store import count, member
from poptorch.enums import SharingStrategy
from poptorch.poptorch_core import Error

_START_METHODS = {SharingStrategy.Fork: "fork", SharingStrategy.ForkServer: "forkserver"}
_BATCH, _END, _FAILED = "batch", "end", "failed"


class AsynchronousDataAccessor:
    """Iterates over `dataset`, which may be a DataLoader, in another process. Tensors arrive in shared memory.

    Args:
        buffer_size: how many batches the process may be ahead.
        load_indefinitely: start on the next epoch before it is asked for.
        sharing_strategy: a member or its name. Fork inherits the dataset. The others pickle it, and import the main
            module again.
        rebatched_size: join what the dataset yields into batches of this many samples.

    `miss_sleep_time_in_ms` and `early_preload` have no effect, as nothing polls and loading starts at once.
    """

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy | str = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        self._dataset = dataset
        if isinstance(sharing_strategy, str):
            sharing_strategy = SharingStrategy.__members__.get(sharing_strategy, sharing_strategy)
        context: Any = multiprocessing.get_context(
            _START_METHODS.get(member(sharing_strategy, SharingStrategy), "spawn")
        )
        if sharing_strategy is SharingStrategy.ForkServer:
            context.set_forkserver_preload(["poptorch"])  # Each worker would take seconds to import PyTorch.
        self._pipe, theirs = context.Pipe()
        seed = int(torch.empty((), dtype=torch.int64).random_())
        settings = count(buffer_size, "buffer_size"), load_indefinitely, rebatched_size, seed
        worker = context.Process(target=_serve, args=(theirs, dataset, *settings), daemon=True)
        worker.start()
        theirs.close()
        if hasattr(dataset, "_is_read_elsewhere"):  # A poptorch.DataLoader, whose place only the worker will know.
            dataset._is_read_elsewhere = True
        logger.debug(f"AsynchronousDataAccessor worker process: {worker.pid}")
        self._stop = multiprocessing.util.Finalize(self, _stop, (self._pipe, worker), exitpriority=0)
        self._epoch, self._has_begun, self._has_ended = 0, False, False
        self._first: list[Any] = [self._receive("worker thread failed to start")]

    def terminate(self) -> None:
        """End the process. That also happens when nothing refers to the accessor any more."""
        self._stop()

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> AsynchronousDataAccessor:
        if self._has_begun:
            self._epoch, self._has_begun, self._has_ended = self._epoch + 1, False, False
            self._send(0)
        return self

    def __next__(self) -> Any:
        self._has_begun = True
        while not self._has_ended:
            epoch, kind, payload = self._first.pop() if self._first else self._receive("worker failed")
            self._send(1)
            if epoch == self._epoch:
                if kind == _BATCH:
                    return payload
                self._has_ended = True
        raise StopIteration

    def _send(self, credit: int) -> None:
        with suppress(OSError):  # The next `_receive` says why the worker has gone.
            self._pipe.send((credit, self._epoch))

    def _receive(self, failure: str) -> tuple[int, str, Any]:
        if not self._stop.still_active():
            raise Error("This AsynchronousDataAccessor has been terminated. Make a new one.")
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            remedy = "It ended without a message. Is the program's work under `if __name__ == '__main__':`?"
            message = 0, _FAILED, remedy
        if message[1] == _FAILED:
            self.terminate()
            raise Error(f"AsynchronousDataAccessor {failure}. {message[2]}")
        return message


def _stop(pipe: Any, worker: Any) -> None:
    with suppress(OSError):
        pipe.send(None)
    pipe.close()
    worker.join(2)
    worker.kill()
    worker.join()


def _serve(pipe: Any, dataset: Any, credit: int, runs_ahead: bool, size: int | None, seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the consumer too, which then ends this process.
    for number in PREEMPTION_SIGNALS:  # A spawned process may have threads already, which the shelter does not cover.
        signal.signal(number, lambda number, frame: None)
    shelter_worker()
    multiprocessing.current_process().daemon = False  # A DataLoader starts workers of its own.
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)  # A forked process has lost its parent's threads.
    torch.manual_seed(seed)
    wanted = 0

    def wait_for(least: int) -> None:
        nonlocal credit, wanted
        while not credit or wanted < least or pipe.poll():
            if (message := pipe.recv()) is None:
                raise EOFError
            credit, wanted = credit + message[0], message[1]

    with suppress(EOFError, ConnectionError):
        for epoch in itertools.count():
            wait_for(0 if runs_ahead else epoch)
            for kind, payload in _messages(dataset if size is None else rebatched(dataset, size, False)):
                wait_for(0)
                if wanted > epoch and kind != _FAILED:
                    break
                pipe.send((epoch, kind, payload))
                credit -= 1


def _messages(batches: Any) -> Any:
    try:
        for batch in batches:
            yield _BATCH, batch
    except Exception:
        traceback.print_exc()
        yield _FAILED, traceback.format_exc()
    else:
        yield _END, None
