"""Passing the signals that poprun receives on to its instances, once each."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import time
from contextlib import suppress
from signal import SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2

import psutil

from poprep_launch import instance

ENDING_SIGNALS = {SIGINT: 3.0, SIGQUIT: 3.0, SIGHUP: 3.0, SIGTERM: math.inf}
"""The seconds that instances get to finish. A scheduler follows SIGTERM with SIGKILL when its own time is up."""
OTHER_SIGNALS = (SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP, SIGCONT)

# What each launcher passes on to other hosts. Most other signals would kill it.
_FORWARDED_BY_HYDRA = {SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGTSTP, SIGCONT}
_FORWARDED_BY_OPEN_MPI = {SIGINT, SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP, SIGCONT}
# A terminal, `timeout` and systemd signal both poprun and the launcher. The launcher forwards it within this time.
ECHO_SECONDS = 0.5


class Forwarder:
    """Sends each signal on, unless the instances report that it has reached them by another way."""

    def __init__(self, launcher: subprocess.Popen, instances: int, is_open_mpi: bool) -> None:
        self.launcher = launcher
        self.unfinished = instances
        self.is_open_mpi = is_open_mpi
        self.forwarded = _FORWARDED_BY_OPEN_MPI if is_open_mpi else _FORWARDED_BY_HYDRA
        self._received: dict[int, float] = {}
        self._reported: dict[int, float] = {}
        self._sent: set[int] = set()

    def receive(self, number: int) -> None:
        """Take a signal that poprun has received."""
        if number in (SIGTSTP, SIGCONT):
            self._send(number)
            if number == SIGTSTP:
                os.kill(os.getpid(), SIGSTOP)
        else:
            self._received.setdefault(SIGTERM if number == SIGHUP else number, time.monotonic())

    def report(self, index: int, number: int) -> None:
        """Take note that instance `index` has received a signal."""
        if index == 0 and number in self._sent:
            self._sent.remove(number)
        elif index == 0:
            self._reported[number] = time.monotonic()

    def send_due(self) -> list[int]:
        """Send the signals that have not reached the instances by themselves. Return those that cannot be sent."""
        lost = []
        for number, since in list(self._received.items()):
            if self._reported.pop(number, -math.inf) > since - ECHO_SECONDS:
                del self._received[number]
            elif time.monotonic() > since + ECHO_SECONDS:
                del self._received[number]
                self._sent.add(number)
                lost += [] if self._send(number) else [number]
        return lost

    def kill_local(self) -> None:
        """End the instances on this host at once."""
        _signal_groups(self._local_groups(), signal.SIGKILL)

    def _send(self, number: int) -> bool:
        # Directly where possible: Open MPI follows SIGTERM with SIGKILL after a second, and Hydra dies of SIGUSR2.
        if len(groups := self._local_groups()) >= self.unfinished:
            # Hydra gives each instance a session with no terminal, where SIGTSTP does nothing.
            _signal_groups(groups, SIGSTOP if number == SIGTSTP else number)
        elif number == SIGTERM and self.is_open_mpi:
            self.launcher.send_signal(instance.SIGTERM_REQUEST)
        elif number in self.forwarded:
            self.launcher.send_signal(number)
        else:
            return False
        return True

    def _local_groups(self) -> set[int]:
        """The process groups of the instances that run on this host."""
        groups = set()
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.launcher.pid).children(recursive=True):
                with suppress(psutil.Error, ProcessLookupError):
                    if process.cmdline() == instance.COMMAND and os.getpgid(process.pid) == process.pid:
                        groups.add(process.pid)
        return groups


def _signal_groups(groups: set[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)


def signal_name(number: int) -> str:
    """Return the signal's number and description, as in "signal 9 (Killed)"."""
    return f"signal {number} ({signal.strsignal(number)})"
