"""The thread pool that blocks of replicas, and tiles of large ops, run on."""

from __future__ import annotations

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from ipusim import blas
from ipusim.errors import popart_exception
from poprep_collectives.host import core_share
from poprep_collectives.settings import THREADS, TUNE_MALLOC

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 1024


class _Status(threading.local):
    threads = 0
    """The size of the pool while this thread runs a task of it, and otherwise 0."""
    stops: tuple[threading.Event, ...] = ()
    """One for each `map_shares` that this thread's task is part of. It is set once nobody waits for the result."""


_status = _Status()
_working: set[object] = set()
"""A token for each thread that has been given a task."""
_invitations: dict[object, Callable[[], None]] = {}
"""Joint work in progress, once for each further thread that it can use."""
_idle: list[SimpleQueue[Callable[[], None]]] = []
"""The inboxes of the pool's threads that have no task."""
os.register_at_fork(after_in_child=_idle.clear)  # A forked child has none of them.


def thread_count() -> int:
    """POPREP_THREADS, or this rank's share of the cores."""
    return THREADS.number(popart_exception, 1, MAX_THREADS) if THREADS.text else _share_of_cores()


def free_threads() -> int:
    """How many threads the caller can use. A task of the pool gets those that have run out of work, and its own."""
    return max(1, _status.threads - len(_working) + 1) if _status.threads else thread_count()


def map_shares(work: Callable[[Sequence[T]], R], items: Sequence[T]) -> list[R]:
    """Cut `items` into one contiguous share per free thread, and call `work` on each. The caller takes the first."""
    count = min(free_threads(), len(items)) if len(items) > 1 else 1
    if count == 1:
        return [work(items)]
    shares = [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]
    threads, tokens = _status.threads or thread_count(), [object() for _ in shares]
    _working.update(tokens[1:] if _status.threads else tokens)  # Before any starts, or the first would see idle ones.
    stops = (*_status.stops, stop := threading.Event())
    tasks = [partial(_as_task, work, share, token, threads, stops) for share, token in zip(shares, tokens)]
    futures: list[Future[R]] = []
    try:
        for task in tasks[1:]:
            futures.append(_start(task))
        return [tasks[0](), *(future.result() for future in futures)]
    except BaseException:  # Such as Ctrl-C, which only the main thread sees.
        stop.set()
        wait(futures)
        raise
    finally:
        _working.difference_update(tokens)


def check_cancelled() -> None:
    """End this thread's task if its caller has failed or been interrupted. Whatever can run for long calls this."""
    if any(stop.is_set() for stop in _status.stops):
        raise CancelledError


def run_jointly(work: Callable[[], None], threads: int) -> None:
    """Call `work` on up to `threads` threads: the free ones, and any that finishes its task meanwhile.

    The calls must divide the work among themselves, whenever they arrive, and return only when all of it is done.
    """
    if threads == 1:
        return work()
    free = min(threads, free_threads())
    invitations = {object(): work for _ in range(threads - free)}
    try:
        _invitations.update(invitations)
        map_shares(lambda _: work(), range(free))
    finally:
        for token in invitations:
            _invitations.pop(token, None)


@contextmanager
def kernel_environment() -> Iterator[None]:
    """Run kernels with one BLAS thread, since its results depend on their number, and without NumPy's warnings."""
    _keep_freed_memory()
    with blas.one_thread(), np.errstate(all="ignore"):
        yield


def _as_task(
    work: Callable[[Sequence[T]], R],
    share: Sequence[T],
    token: object,
    threads: int,
    stops: tuple[threading.Event, ...],
) -> R:
    outer = _status.threads, _status.stops
    _status.threads, _status.stops = threads, stops
    try:
        blas.join_limit()
        with np.errstate(all="ignore"):  # Threads do not inherit it.
            result = work(share)
        with suppress(KeyError):
            while not outer[0]:
                _invitations.popitem()[1]()
        return result
    finally:
        _status.threads, _status.stops = outer
        _working.discard(token)


def _start(task: Callable[[], R]) -> Future[R]:
    """Give a task to an idle thread, or a new one. `ThreadPoolExecutor` takes none once the main thread has ended."""
    future: Future[R] = Future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        try:
            threading.Thread(target=_serve, args=(inbox,), name="poprep", daemon=True).start()
        except RuntimeError:  # From Python 3.12, no thread can start in an exit handler.
            future.set_result(task())
            return future

    def run() -> None:
        try:
            finish = partial(future.set_result, task())
        except BaseException as error:
            finish = partial(future.set_exception, error)
        _idle.append(inbox)  # Before the caller goes on, or it would start another thread, and malloc another heap.
        finish()

    inbox.put(run)
    return future


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()


@cache
def _keep_freed_memory() -> None:
    """By default glibc returns large freed arrays to the kernel, and each temporary then pays for page faults."""
    if platform.libc_ver()[0] == "glibc" and TUNE_MALLOC.text != "0":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for parameter, megabytes in ((mmap_threshold, 32), (trim_threshold, 256), (top_pad, 64)):
            ctypes.CDLL(None).mallopt(parameter, megabytes << 20)


_share_of_cores = cache(core_share)
