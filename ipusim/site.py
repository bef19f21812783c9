"""Where an op comes from and where it runs."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Literal

MAIN = "main"
WEIGHTS_FROM_HOST = "weights_from_host"
WEIGHTS_TO_HOST = "weights_to_host"

_OUR_PACKAGES = frozenset({"poprep_collectives", "ipusim", "poprep", "popart", "popdist", "popxl", "contextlib"})


@dataclass(frozen=True)
class Site:
    """Only `entry` changes what a program computes. The rest serves error messages, transforms and reports."""

    name: str = ""
    source: str = ""
    """The user's `file:line`."""
    ipu: int | None = None
    """The virtual graph: an IPU within the replica."""
    stage: int | None = None
    phase: int | None = None
    tile_set: Literal["compute", "io"] = "compute"
    part: Literal["forward", "backward", "update"] = "forward"
    recompute: bool = False
    """On a device the outputs would be dropped after the forward pass, and made again for the backward pass."""
    off_chip: bool = False
    """On a device the outputs would rest in streaming memory until a later phase or the backward pass needs them."""
    entry: str = MAIN
    """For an op of the main graph, the entry point of the Program that runs it."""

    def describe(self, op_name: str) -> str:
        name = f" '{self.name}'" if self.name else ""
        return f"{op_name}{name} at {self.source}" if self.source else f"{op_name}{name}"


def user_source() -> str:
    """Return `file:line` of the innermost caller outside poprep."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _OUR_PACKAGES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
