"""Watching a running job: relaying its output, ending it at the first failure, and finding its exit status."""

from __future__ import annotations

import base64
import math
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

from poprep_launch.instance import FRAME
from poprep_launch.output import Output
from poprep_launch.processes import running

_LAST_WORDS_SECONDS = 0.3
_SIGNAL_GRACE_SECONDS = 3.0


class Supervisor:
    def __init__(self, instances: int, output: Output) -> None:
        self.instances = instances
        self.output = output
        self.statuses: dict[int, int] = {}
        """In the order of exit. A negative status is a signal."""
        self.signal = 0
        self.deadline = math.inf

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Run the launcher, and return the job's exit status."""
        with running(command, environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as launcher:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    signal.signal(number, lambda number, frame: self._interrupt(number, launcher))
            self._relay(launcher)
        self.output.flush(patience=0)
        return self._verdict(launcher.returncode)

    def _interrupt(self, number: int, launcher: subprocess.Popen) -> None:
        """Give the instances a moment to act on the signal, unless it comes twice."""
        self.deadline = time.monotonic() + (0 if self.signal else _SIGNAL_GRACE_SECONDS)
        self.signal = number
        if number != signal.SIGINT:  # The terminal sends Ctrl-C to the launcher too, and a second one aborts it.
            launcher.terminate()

    def _relay(self, launcher: subprocess.Popen) -> None:
        assert launcher.stdout
        pipe, unfinished = launcher.stdout.fileno(), b""
        while time.monotonic() < self.deadline:
            if select.select([pipe], [], [], 0.1)[0]:
                if not (data := os.read(pipe, 1 << 16)):
                    launcher.wait()
                    return
                *lines, unfinished = (unfinished + data).split(b"\n")
                for line in lines:
                    self._take(line + b"\n")
            elif launcher.poll() is not None:
                return
            self.output.flush()

    def _take(self, line: bytes) -> None:
        if not (frame := FRAME.search(line)):
            if self.deadline == math.inf:  # Later on, the launcher only describes the ending that we know of.
                self.output.announce(line)
            return
        instance, kind, data = int(frame["instance"]), frame["kind"].decode(), base64.b64decode(frame["data"])
        if kind == "status":
            self.statuses[instance] = int(data)
            if int(data) and not self.signal:
                self.deadline = min(self.deadline, time.monotonic() + _LAST_WORDS_SECONDS)
        elif data:
            self.output.add((instance, kind), data)

    def _verdict(self, launcher_status: int) -> int:
        if self.signal:
            self._say(f"The job was ended by {signal.Signals(self.signal).name}.")
            return 128 + self.signal
        for instance, status in self.statuses.items():
            if status:
                self.output.reveal(instance)
                ending = f"exited with status {status}" if status > 0 else f"was killed by {_signal_name(-status)}"
                self._say(f"Instance {instance} {ending}, so the job has ended.")
                return status if status > 0 else 128 - status
        unfinished = [instance for instance in range(self.instances) if instance not in self.statuses]
        if unfinished:
            for instance in unfinished:
                self.output.reveal(instance)
            names = ", ".join(map(str, unfinished))
            self._say(f"The MPI launcher exited with status {launcher_status} before instance {names} finished.")
        return (launcher_status if launcher_status >= 0 else 128 - launcher_status) or int(bool(unfinished))

    def _say(self, text: str) -> None:
        self.output.announce(f"poprun: {text}\n".encode())


def _signal_name(number: int) -> str:
    return f"signal {number} ({signal.strsignal(number)})"
