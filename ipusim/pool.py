"""The thread pool that blocks of replicas, and tiles of large ops, run on."""

from __future__ import annotations

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from ipusim.errors import popart_exception
from poprep_collectives.launcher import current_launch

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 1024


class _Status(threading.local):
    threads = 0
    """The size of the pool while this thread runs a task of it, and otherwise 0."""


_status = _Status()
_working: set[object] = set()
"""A token for each thread that has been given a task."""
_invitations: dict[object, Callable[[], None]] = {}
"""Joint work in progress, once for each further thread that it can use."""


def thread_count() -> int:
    """POPREP_THREADS, or this rank's share of the cores."""
    text = os.environ.get("POPREP_THREADS", "").strip()
    if not text:
        return _share_of_cores()
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise popart_exception(f"POPREP_THREADS is {text!r}. Set it to a whole number from 1 to {MAX_THREADS}.")
    return int(text)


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
    try:
        executor = _executor(os.getpid(), MAX_THREADS if _status.threads else threads - 1)
        futures = [executor.submit(_as_task, work, shares[i], tokens[i], threads) for i in range(1, count)]
        try:
            first = _as_task(work, shares[0], tokens[0], threads)
        finally:
            wait(futures)
    finally:
        _working.difference_update(tokens)
    return [first, *(future.result() for future in futures)]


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
    with _blas().limit(limits=1), np.errstate(all="ignore"):
        yield


def _as_task(work: Callable[[Sequence[T]], R], share: Sequence[T], token: object, threads: int) -> R:
    outer, _status.threads = _status.threads, threads
    try:
        with np.errstate(all="ignore"):  # Threads do not inherit it.
            result = work(share)
        with suppress(KeyError):
            while not outer:
                _invitations.popitem()[1]()
        return result
    finally:
        _status.threads = outer
        _working.discard(token)


@cache
def _executor(pid: int, workers: int) -> ThreadPoolExecutor:
    """One per process: a forked child inherits the object, but not its threads.

    Outermost tasks have their own, of no more threads than they need, since malloc keeps a heap for each thread.
    """
    return ThreadPoolExecutor(workers, thread_name_prefix="poprep")


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@cache
def _keep_freed_memory() -> None:
    """By default glibc returns large freed arrays to the kernel, and each temporary then pays for page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for parameter, megabytes in ((mmap_threshold, 32), (trim_threshold, 256), (top_pad, 64)):
            ctypes.CDLL(None).mallopt(parameter, megabytes << 20)


@cache
def _share_of_cores() -> int:
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(allowed, cores // current_launch().local_size))
