import subprocess
import sys
import threading
import time

import pytest
import threadpoolctl

from ipusim.pool import check_cancelled, free_threads, kernel_environment, map_shares, run_jointly


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setenv("POPREP_THREADS", "2")


def test_a_task_runs_alone_while_every_thread_is_busy():
    both = threading.Barrier(2, timeout=60)

    def work(share):
        both.wait()
        inner = map_shares(list, range(4))
        both.wait()
        return inner

    assert map_shares(work, range(2)) == [[[0, 1, 2, 3]]] * 2


@pytest.mark.parametrize("slow", [0, 1])
def test_a_task_borrows_a_thread_that_has_finished(slow):
    def work(share):
        deadline = time.monotonic() + 60
        while share[0] == slow and free_threads() == 1 and time.monotonic() < deadline:
            time.sleep(0.001)
        return map_shares(list, range(4)) if share[0] == slow else None

    assert map_shares(work, range(2))[slow] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failed_task_raises_in_the_caller_and_frees_its_thread(failing):
    with pytest.raises(ZeroDivisionError):
        map_shares(lambda share: 1 / (share[0] - failing), range(2))
    test_a_task_borrows_a_thread_that_has_finished(0)


@pytest.mark.parametrize("slow", [0, 1])
def test_a_thread_that_finishes_joins_work_in_progress(slow):
    started, both, members = threading.Event(), threading.Barrier(2, timeout=60), set()

    def joint():
        started.set()
        members.add(threading.get_ident())
        both.wait()

    map_shares(lambda share: run_jointly(joint, 2) if share[0] == slow else started.wait(60), range(2))
    assert len(members) == 2


def blas_threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}


def test_blas_has_one_thread_until_the_last_of_two_threads_ends_its_run():
    started, joined = threading.Event(), threading.Event()

    def first():
        with kernel_environment():
            started.set()
            joined.wait(60)

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = blas_threads()
        (thread := threading.Thread(target=first)).start()
        started.wait(60)
        assert 1 in blas_threads()
        with kernel_environment():
            joined.set()
            thread.join()
            assert 1 in blas_threads()
        assert blas_threads() == before


def test_an_interrupt_ends_the_other_threads_tasks():
    def work(share):
        if share[0] == 0:
            raise KeyboardInterrupt
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            check_cancelled()
        finished.append(share)

    finished = []
    with pytest.raises(KeyboardInterrupt):
        map_shares(work, range(2))
    assert not finished


def test_products_run_on_a_small_stack_and_after_the_main_thread_has_ended():
    script = """
import atexit, threading
import numpy as np
from ipusim.kernels import multiply

def product():
    a = np.ones((600, 600), np.float32)
    print(multiply(a.T, a[None], np.empty_like(a)).min(), flush=True)

threading.stack_size(256 << 10)
threading.Thread(target=lambda: (threading.main_thread().join(), product())).start()
atexit.register(product)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["600.0"] * 2, done.stderr
