"""Signals to poprun reach each instance once, and the instances get time to act on them."""

import math
import os
import signal
import sys
import time
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

from poprep_launch import signals
from poprep_launch.supervisor import Supervisor
from tests.jobs import OPEN_MPI, POPRUN, needs_open_mpi, on_both_libraries, started

TWO = [*POPRUN, "--num-instances=2", "--num-replicas=2", "--tag-output=no"]
# A suite that runs in the background ignores SIGINT, and poprun would rightly inherit that.
LISTEN = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)


@contextmanager
def waiting_job(traps, library=None, options=()):
    """Yield a job of two shells, once they have set `traps`, and the shells' process ids."""
    script = f"{traps}; echo $$; while :; do sleep 600 & wait; done"
    with started([*TWO, *options, "sh", "-c", script], library, start_new_session=True, preexec_fn=LISTEN) as job:
        yield job, [int(job.stdout.readline()) for _ in range(2)]


@on_both_libraries
def test_warnings_are_forwarded_and_the_job_lives_on(library):
    names = ["ALRM", "USR1", "USR2"]
    traps = "; ".join(f"trap 'echo {name}' {name}" for name in names) + "; trap 'kill $!; exit' TERM"
    with waiting_job(traps, library) as (job, shells):
        for name in names:
            job.send_signal(getattr(signal, f"SIG{name}"))
        assert sorted(job.stdout.readline().strip() for _ in range(6)) == sorted(2 * names)
        assert job.poll() is None
        for shell in shells:
            os.kill(shell, signal.SIGKILL)


@on_both_libraries
@pytest.mark.slow
def test_instances_finish_saving_however_often_sigterm_comes(library):
    # Open MPI's own launcher would kill them after a second.
    with waiting_job("trap 'trap \"\" TERM; echo asked; sleep 1.2; echo saved; exit' TERM", library) as (job, _):
        job.terminate()
        assert job.stdout.readline() == "asked\n"
        job.terminate()
        assert job.stdout.read().count("saved") == 2
        assert job.wait(60) == 143


@needs_open_mpi
@pytest.mark.parametrize("route", ["to the launcher too", "through the launcher"])
@pytest.mark.slow
def test_open_mpi_does_not_kill_instances_that_are_saving(route):
    """A scheduler signals every process, and instances on other hosts are reached only through the launcher."""
    remote = "import poprep_launch.poprun as p, poprep_launch.signals as s; s.Forwarder._local_groups = lambda _: ()"
    poprun = [sys.executable, "-c", f"{remote}; p.main()"] if route == "through the launcher" else POPRUN
    script = "trap 'sleep 2.5; echo saved; exit' TERM; echo ready; sleep 600 & wait"
    with started([*poprun, *TWO[len(POPRUN) :], "sh", "-c", script], OPEN_MPI) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        if route == "to the launcher too":
            psutil.Process(job.pid).children()[0].terminate()
        job.terminate()
        assert job.stdout.read().count("saved") == 2


def test_sigterm_sets_no_deadline_by_default():
    supervisor = Supervisor(2, output=None)
    supervisor._interrupt(signal.SIGTERM, signals.Forwarder(None, 2, is_open_mpi=False))
    assert (supervisor.signal, supervisor.deadline) == (signal.SIGTERM, math.inf)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGQUIT, signal.SIGHUP])
def test_a_terminals_signals_leave_three_seconds_and_another_ctrl_c_none(number):
    supervisor, forwarder = Supervisor(2, output=None), signals.Forwarder(None, 2, is_open_mpi=False)
    before = time.monotonic()
    supervisor._interrupt(number, forwarder)
    assert before + 3 < supervisor.deadline < time.monotonic() + 4
    supervisor._interrupt(signal.SIGINT, forwarder)
    assert supervisor.deadline < before


@on_both_libraries
@pytest.mark.parametrize(("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)])
def test_the_grace_period_ends_instances_that_ignore_a_signal(library, number, send):
    with waiting_job("trap '' INT TERM", library, ["--grace-period=0"]) as (job, _):
        send(job.pid, number)
        assert job.wait(60) == 128 + number
        assert f"ended by {number.name}, before instance 0, 1 finished" in job.stderr.read()


def test_sigint_for_poprun_alone_reaches_the_instances():
    with waiting_job("trap 'echo interrupted; kill $!; exit' INT") as (job, _):
        job.send_signal(signal.SIGINT)
        assert job.stdout.read().count("interrupted") == 2
        assert job.wait(60) == 130


def test_ctrl_z_stops_the_instances_until_poprun_continues():
    def await_stopped(pids, stopped):
        deadline = time.monotonic() + 60
        while any((psutil.Process(pid).status() == "stopped") != stopped for pid in pids):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with waiting_job(":") as (job, shells):
        job.send_signal(signal.SIGTSTP)
        await_stopped([job.pid, *shells], True)
        job.send_signal(signal.SIGCONT)
        await_stopped([job.pid, *shells], False)
        os.kill(shells[0], signal.SIGKILL)


class RemoteLauncher:
    """A launcher whose instances are all on other hosts."""

    pid = os.getpid()

    def __init__(self):
        self.signals = []
        self.send_signal = self.signals.append


@pytest.fixture
def forwarder(monkeypatch):
    monkeypatch.setattr(signals, "ECHO_SECONDS", 0.05)
    return signals.Forwarder(RemoteLauncher(), 2, is_open_mpi=False)


def forwarded(forwarder, number):
    forwarder.receive(number)
    time.sleep(0.06)
    return forwarder.send_due()


def test_other_hosts_get_what_the_launcher_can_forward(forwarder):
    assert forwarded(forwarder, signal.SIGUSR1) == []
    forwarder.report(0, signal.SIGUSR1)  # The answer to the first must not hide the second.
    assert forwarded(forwarder, signal.SIGUSR1) == []
    assert forwarded(forwarder, signal.SIGUSR2) == [signal.SIGUSR2]
    assert forwarded(forwarder, signal.SIGHUP) == []
    assert forwarder.launcher.signals == [signal.SIGUSR1, signal.SIGUSR1, signal.SIGTERM]


def test_a_signal_that_the_launcher_got_too_is_not_sent_twice(forwarder):
    forwarder.receive(signal.SIGTERM)
    forwarder.report(0, signal.SIGTERM)
    assert forwarded(forwarder, signal.SIGTERM) == []
    assert forwarder.launcher.signals == []
