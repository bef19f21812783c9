"""Arguments and output that subcommands share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path


def file_name(text: str) -> Path:
    return Path(text).expanduser()


def shown(name: str) -> str:
    """A name as it is, unless a terminal would hide it or obey it."""
    return name if name.isprintable() and name.strip() == name != "" else ascii(name)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
