"""What the launcher starts for each instance: it runs the program, and reports its output and status to poprun.

Launchers cut lines apart, and may lose a rank's status or wait for ever after it failed. So the reports are frames,
which travel on stderr. This file runs as a script, on the standard library alone, to start quickly.
"""

from __future__ import annotations

import base64
import fcntl
import json
import os
import re
import select
import signal
import subprocess
import sys
import termios
import time
import zlib
from typing import Any

PLAN_VARIABLE = "POPREP_PLAN"
COMMAND = [sys.executable, "-I", "-S", __file__]
FRAME = re.compile(rb"\x1e(?P<instance>\d+) (?P<kind>stdout|stderr|status|signal|alive) (?P<data>[\w+/=]*)\n")
SIGTERM_REQUEST = signal.SIGURG
"""Makes an instance send itself SIGTERM. Open MPI passes this on, whereas it follows SIGTERM with SIGKILL."""

_CHUNK_BYTES = 3000  # Its frame fits in the 4,096 bytes that a launcher forwards in one piece.
_HEARTBEAT_SECONDS = 1.0
_VARIABLE_BYTES = 60_000  # Linux refuses an environment variable of 128 KiB.
_CAUGHT = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)


def plan_variables(plan: dict[str, Any]) -> dict[str, str]:
    """Return the environment variables that carry `plan` to `main`. Launchers would misread the program's arguments."""
    text = base64.b64encode(zlib.compress(json.dumps(plan).encode())).decode()
    starts = range(0, len(text), _VARIABLE_BYTES)
    parts = {f"{PLAN_VARIABLE}_{i}": text[start : start + _VARIABLE_BYTES] for i, start in enumerate(starts)}
    return {PLAN_VARIABLE: str(len(parts))} | parts


def main() -> int:
    """Run the program that the plan names, and return its exit status as a shell gives it."""
    parts = [os.environ.pop(f"{PLAN_VARIABLE}_{i}") for i in range(int(os.environ.pop(PLAN_VARIABLE)))]
    plan = json.loads(zlib.decompress(base64.b64decode("".join(parts))))
    rank, local_rank = (int(os.environ.get(name, 0)) for name in plan["rank_variables"])
    os.environ.update(plan["variables"] | plan["instance_variables"].get(str(rank), {}))
    os.environ["POPDIST_REPLICA_INDEX_OFFSET"] = str(rank * plan["local_replicas"])
    os.environ["POPDIST_LOCAL_INSTANCE_INDEX"] = str(local_rank)
    # Launchers signal the whole process group. The program decides what follows, and this process reports it.
    signals: list[int] = []
    for number in _CAUGHT:
        signal.signal(number, lambda number, frame: signals.append(number))
    signal.signal(SIGTERM_REQUEST, lambda number, frame: os.killpg(0, signal.SIGTERM))
    try:
        # The program reaches the launcher through an inherited descriptor.
        program = subprocess.Popen(plan["command"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, close_fds=False)
    except OSError as error:
        _send(rank, "stderr", f"Cannot run {plan['command'][0]}: {error.strerror}.\n".encode())
        status = 127
    else:
        status = _relay(rank, program, signals)
    _send(rank, "status", str(status).encode())
    _wait_until_forwarded()
    return status if status >= 0 else 128 - status


def _relay(rank: int, program: subprocess.Popen, signals: list[int]) -> int:
    assert program.stdout and program.stderr
    kinds = {program.stdout.fileno(): "stdout", program.stderr.fileno(): "stderr"}
    heartbeat = time.monotonic()
    while program.poll() is None:
        for pipe in select.select(list(kinds), [], [], 0.1 if kinds else 0.005)[0]:
            if data := os.read(pipe, _CHUNK_BYTES):
                _send(rank, kinds[pipe], data)
            else:
                del kinds[pipe]
        while signals:
            _send(rank, "signal", b"%d" % signals.pop(0))
        if time.monotonic() > heartbeat + _HEARTBEAT_SECONDS:
            heartbeat = time.monotonic()
            _send(rank, "alive", b"")  # If poprun was killed, forwarding this ends the launcher.
    for pipe, kind in kinds.items():  # The program's workers may keep a pipe open, so take only what is there.
        for _ in range(0, _unread_bytes(pipe), _CHUNK_BYTES):
            _send(rank, kind, os.read(pipe, _CHUNK_BYTES))
    return program.returncode


def _send(rank: int, kind: str, data: bytes) -> None:
    _wait_until_forwarded()
    os.write(2, b"\x1e%d %s %s\n" % (rank, kind.encode(), base64.b64encode(data)))


def _wait_until_forwarded() -> None:
    """A launcher that finds several frames waiting may forward half of one, and then another rank's."""
    launcher = os.getppid()
    while _unread_bytes(2) and os.getppid() == launcher:
        time.sleep(1e-4)


def _unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


if __name__ == "__main__":
    sys.exit(main())
