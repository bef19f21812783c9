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

PLAN_VARIABLE = "POPREP_PLAN"
FRAME = re.compile(rb"\x1e(?P<instance>\d+) (?P<kind>stdout|stderr|status|alive) (?P<data>[\w+/=]*)\n")

_CHUNK_BYTES = 3000  # Its frame fits in the 4,096 bytes that a launcher forwards in one piece.
_HEARTBEAT_SECONDS = 1.0


def main() -> int:
    plan = json.loads(os.environ.pop(PLAN_VARIABLE))
    rank, local_rank = (int(os.environ.get(name, 0)) for name in plan["rank_variables"])
    os.environ.update(plan["variables"] | plan["instance_variables"].get(str(rank), {}))
    os.environ["POPDIST_REPLICA_INDEX_OFFSET"] = str(rank * plan["local_replicas"])
    os.environ["POPDIST_LOCAL_INSTANCE_INDEX"] = str(local_rank)
    # Launchers signal the whole process group. The program decides what follows, and this process reports it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    try:
        # The program reaches the launcher through an inherited descriptor.
        program = subprocess.Popen(plan["command"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, close_fds=False)
    except OSError as error:
        _send(rank, "stderr", f"Cannot run {plan['command'][0]}: {error.strerror}.\n".encode())
        status = 127
    else:
        status = _relay(rank, program)
    _send(rank, "status", str(status).encode())
    _wait_until_forwarded()
    return status if status >= 0 else 128 - status


def _relay(rank: int, program: subprocess.Popen) -> int:
    assert program.stdout and program.stderr
    kinds = {program.stdout.fileno(): "stdout", program.stderr.fileno(): "stderr"}
    heartbeat = time.monotonic()
    while program.poll() is None:
        for pipe in select.select(list(kinds), [], [], 0.1 if kinds else 0.005)[0]:
            if data := os.read(pipe, _CHUNK_BYTES):
                _send(rank, kinds[pipe], data)
            else:
                del kinds[pipe]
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
