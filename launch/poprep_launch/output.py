"""The instances' output, in whole lines that say where they come from."""

from __future__ import annotations

import sys
import time
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

Source = tuple[int, str]
"""An instance, and "stdout" or "stderr"."""

_PATIENCE_SECONDS = 0.5
_LONGEST_LINE_BYTES = 1 << 20
_HIDDEN_LINES_KEPT = 100


@dataclass
class Output:
    """Writes the streams of the instances in `shown` to poprun's own, and keeps the end of the others' stderr."""

    shown: Collection[int]
    tagged: bool = True
    timestamps: bool = False
    merge_stderr: bool = False
    folder: Path | None = None
    """Gets every instance's streams as well, laid out as by Open MPI."""
    _unfinished: dict[Source, tuple[bytes, float]] = field(default_factory=dict)
    _open_lines: dict[str, Source] = field(default_factory=dict)
    _hidden: dict[int, deque[bytes]] = field(default_factory=lambda: defaultdict(deque))
    _started_files: set[Source] = field(default_factory=set)

    def add(self, source: Source, data: bytes) -> None:
        """Take the next bytes of a stream, and show the lines that they complete."""
        if self.folder:
            self._save(self.folder, source, data)
        start, _ = self._unfinished.pop(source, (b"", 0))
        lines = (start + data).splitlines(keepends=True)
        if not lines[-1].endswith(b"\n") and len(lines[-1]) < _LONGEST_LINE_BYTES:
            self._unfinished[source] = lines.pop(), time.monotonic()
        self._emit(source, lines)

    def flush(self, patience: float = _PATIENCE_SECONDS) -> None:
        """Show lines whose end has not come for a while, such as prompts and progress bars."""
        for source, (start, since) in list(self._unfinished.items()):
            if time.monotonic() >= since + patience:
                del self._unfinished[source]
                self._emit(source, [start])

    def reveal(self, instance: int) -> None:
        """Show the end of a hidden instance's stderr, since it says why the job failed."""
        self._write((instance, "stderr"), self._hidden.pop(instance, ()))

    def announce(self, text: bytes) -> None:
        """Show lines of poprun's or the launcher's own."""
        sys.stderr.buffer.write(b"\n" + text if self._open_lines.pop("stderr", None) else text)
        sys.stderr.buffer.flush()

    def _emit(self, source: Source, lines: list[bytes]) -> None:
        instance, kind = source
        if instance in self.shown:
            self._write(source, lines)
        elif kind == "stderr":
            self._hidden[instance] = deque([*self._hidden[instance], *lines], _HIDDEN_LINES_KEPT)

    def _write(self, source: Source, lines: Collection[bytes]) -> None:
        instance, kind = source
        target = "stdout" if self.merge_stderr else kind
        tag = (time.ctime() * self.timestamps + f"[1,{instance}]<{kind}>:" * self.tagged).encode()
        stream = getattr(sys, target).buffer
        for line in lines:
            open_line = self._open_lines.pop(target, None)
            if open_line != source:
                stream.write(b"\n" + tag if open_line else tag)
            stream.write(line)
            if not line.endswith((b"\n", b"\r")):
                self._open_lines[target] = source
        stream.flush()

    def _save(self, folder: Path, source: Source, data: bytes) -> None:
        path = folder / "1" / f"rank.{source[0]}" / source[1]
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if source in self._started_files else "wb") as file:
            file.write(data)
        self._started_files.add(source)
