"""Numbers and names as people read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest

KIND_NAMES = {
    "weight": "weights",
    "optimizer_state": "optimizer state",
    "accumulator": "accumulators",
    "constant": "constants",
    "other_state": "other state",
    "stash": "stashes",
    "activation": "activations",
    "gradient": "gradients",
}
ACTIVITY_NAMES = {
    "forward": "forward",
    "recompute": "recomputation",
    "backward": "backward",
    "update": "update",
    "collective": "collectives",
    "copy": "copies between IPUs",
    "host": "host streams",
    "remote": "streaming memory",
    "skipped": "more of the same, not to scale",
}
LEFT_OUT = (
    "Bytes and FLOPs are counted from the program, without code, tile imbalance and exchange buffers. Times are "
    "estimates: a lower bound from peak rates, and an expected time fitted to published BERT and ResNet-50 results."
)


def size(count: float) -> str:
    """Spell a number of bytes with three digits, as in "1.50 KiB"."""
    return _scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"])


def operations(count: float) -> str:
    """Spell a number of floating-point operations, as in "3.20 TFLOP"."""
    return _scaled(count, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"])


def duration(seconds: float) -> str:
    """Spell a time, as in "25.0 us"."""
    return _scaled(seconds * 1e9, 1000, ["ns", "us", "ms", "s"]) if seconds >= 5e-10 else "0"


def share(part: float, whole: float = 1) -> str:
    """Spell `part` of `whole` as a percentage."""
    return f"{part / whole if whole else 0:.1%}"


def counted(count: int, noun: str) -> str:
    """Spell a count with its noun, as in "1 IPU" or "4 IPUs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(name: str) -> str:
    """Spell out control characters, which would break a table or drive a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)


def aligned(rows: Sequence[Sequence[str]], numeric: Sequence[bool] = (), indent: str = "") -> str:
    """Return the rows as lines, with their columns aligned: the `numeric` ones to the right."""
    formats = [f"{'>' if right else '<'}{max(map(len, column))}" for column, right in zip_longest(zip(*rows), numeric)]
    return "\n".join((indent + "  ".join(map(format, row, formats))).rstrip() for row in rows)


def _scaled(value: float, base: int, units: list[str]) -> str:
    power = sum(value >= base**power for power in range(1, len(units)))
    value /= base**power
    decimals = max(2 - int(math.log10(value)), 0) if power else 0
    return f"{value:,.{decimals}f} {units[power]}"
