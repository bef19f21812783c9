import threading
import time

import pytest

from ipusim.pool import free_threads, map_shares, run_jointly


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
