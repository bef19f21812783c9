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
from poprep_launch.signals import ECHO_SECONDS, ENDING_SIGNALS, OTHER_SIGNALS, Forwarder, signal_name

_LAST_WORDS_SECONDS = 0.3


class Supervisor:
    """One job. `grace` limits the seconds that instances get after any signal that ends it."""

    def __init__(self, instances: int, output: Output, grace: float | None = None, is_open_mpi: bool = False) -> None:
        self.instances = instances
        self.output = output
        self.grace = grace
        self.is_open_mpi = is_open_mpi
        self.statuses: dict[int, int] = {}
        """In the order of exit. A negative status is a signal."""
        self.signal = 0
        self.deadline = math.inf

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Run the launcher, and return the job's exit status."""
        # Schedulers signal the launcher too, and Open MPI's would kill the instances before they have saved.
        with running(
            command, environment, blocks_sigterm=self.is_open_mpi, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as launcher:
            forwarder = Forwarder(launcher, self.instances, self.is_open_mpi)
            for number in (*ENDING_SIGNALS, *OTHER_SIGNALS):
                if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    signal.signal(number, lambda number, frame: self._interrupt(number, forwarder))
            self._relay(launcher, forwarder)
            if self.signal and launcher.poll() is None:  # The grace period is over.
                forwarder.kill_local()
        self.output.flush(patience=0)
        return self._verdict(launcher.returncode)

    def _interrupt(self, number: int, forwarder: Forwarder) -> None:
        """Give the instances time to act on a signal. Schedulers repeat SIGTERM, so only Ctrl-C cuts that short."""
        if number in ENDING_SIGNALS and not self.signal:
            self.signal = number
            grace = ENDING_SIGNALS[signal.Signals(number)] if self.grace is None else self.grace
            self.deadline = min(self.deadline, time.monotonic() + ECHO_SECONDS + grace)
        elif number == signal.SIGINT:
            self.deadline = 0
        forwarder.receive(number)

    def _relay(self, launcher: subprocess.Popen, forwarder: Forwarder) -> None:
        assert launcher.stdout
        pipe, unfinished = launcher.stdout.fileno(), b""
        while time.monotonic() < self.deadline:
            if select.select([pipe], [], [], 0.1)[0]:
                if not (data := os.read(pipe, 1 << 16)):
                    launcher.wait()
                    return
                *lines, unfinished = (unfinished + data).split(b"\n")
                for line in lines:
                    self._take(line + b"\n", forwarder)
            elif launcher.poll() is not None:
                return
            self.output.flush()
            for number in forwarder.send_due():
                self._say(f"The MPI launcher cannot pass {signal.Signals(number).name} on to every instance.")

    def _take(self, line: bytes, forwarder: Forwarder) -> None:
        if not (frame := FRAME.search(line)):
            # Once the job is ending, the launcher's own messages add nothing, so they are dropped.
            if self.deadline == math.inf and not self.signal:
                self.output.announce(line)
            return
        instance, kind, data = int(frame["instance"]), frame["kind"].decode(), base64.b64decode(frame["data"])
        if kind == "status":
            self.statuses[instance] = int(data)
            forwarder.unfinished -= 1
            if int(data) and not self.signal:
                self.deadline = min(self.deadline, time.monotonic() + _LAST_WORDS_SECONDS)
        elif kind == "signal":
            forwarder.report(instance, int(data))
        elif data:
            self.output.add((instance, kind), data)

    def _verdict(self, launcher_status: int) -> int:
        unfinished = [instance for instance in range(self.instances) if instance not in self.statuses]
        names = ", ".join(map(str, unfinished))
        if self.signal:
            cut_short = f", before instance {names} finished" if unfinished else ""
            self._say(f"The job was ended by {signal.Signals(self.signal).name}{cut_short}.")
            return 128 + self.signal
        for instance, status in self.statuses.items():
            if status:
                self.output.reveal(instance)
                ending = f"exited with status {status}" if status > 0 else f"was killed by {signal_name(-status)}"
                self._say(f"Instance {instance} {ending}, so the job has ended.")
                return status if status > 0 else 128 - status
        if unfinished:
            for instance in unfinished:
                self.output.reveal(instance)
            self._say(f"The MPI launcher exited with status {launcher_status} before instance {names} finished.")
        return (launcher_status if launcher_status >= 0 else 128 - launcher_status) or int(bool(unfinished))

    def _say(self, text: str) -> None:
        self.output.announce(f"poprun: {text}\n".encode())
