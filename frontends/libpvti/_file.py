"""A process's trace file: a JSON list of Chrome trace events, which is complete after every event."""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
import time
from functools import cache
from pathlib import Path
from typing import Any

_END = b"\n]\n"
_EXAMPLE = """PVTI_OPTIONS='{"enable": "true", "directory": "reports"}'"""

_lock = threading.Lock()
_path: Path | None = None


@cache
def directory() -> Path | None:
    """Return where PVTI_OPTIONS wants the trace, or None if tracing is off."""
    text = os.environ.get("PVTI_OPTIONS", "").strip() or "{}"
    try:
        options = json.loads(text)
        enabled = {"true": True, "false": False}[str(options.get("enable", False)).lower()]
        return Path(options.get("directory", ".")).expanduser().absolute() if enabled else None
    except (ValueError, AttributeError, KeyError, TypeError):
        raise ValueError(f"PVTI_OPTIONS is {text!r}. It must be JSON of this form: {_EXAMPLE}") from None


def record(phase: str, name: str, **fields: Any) -> None:
    """Add an event of this thread, at this moment, if tracing is on."""
    global _path
    if not (folder := directory()):
        return
    event = _event(phase, name, **fields)
    with _lock:
        if not _path:
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"{socket.gethostname()}_{os.getpid()}_{time.time_ns()}.pvti"
            path.write_bytes(b"[\n" + _event("M", "process_name", args={"name": Path(sys.argv[0]).name}) + _END)
            _path = path
        with _path.open("r+b") as file:
            file.seek(-len(_END), os.SEEK_END)
            file.write(b",\n" + event + _END)


def close() -> None:
    """Leave the file as it is. The next event starts another."""
    global _path
    with _lock:
        _path = None


def _event(phase: str, name: str, **fields: Any) -> bytes:
    place = {"ts": time.monotonic_ns() / 1000, "pid": os.getpid(), "tid": threading.get_native_id()}
    return json.dumps({"ph": phase, "name": str(name), **place, **fields}).encode()


def _leave_file_to_parent() -> None:
    global _lock, _path
    _lock, _path = threading.Lock(), None


os.register_at_fork(after_in_child=_leave_file_to_parent)
