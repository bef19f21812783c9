"""Where an op comes from and where it runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Literal

MAIN = "main"
WEIGHTS_FROM_HOST = "weights_from_host"
WEIGHTS_TO_HOST = "weights_to_host"

OUR_PACKAGES = {
    "poprep_collectives",
    "ipusim",
    "poprep",
    "horovod",
    "libpvti",
    "popart",
    "popdist",
    "poptorch",
    "popxl",
}
# popxl-addons is usually a checkout on PYTHONPATH, so its path does not show that it is a library.
_SKIPPED_PACKAGES = frozenset({*OUR_PACKAGES, "contextlib", "popxl_addons"})
_PYTHON_S_OWN = ("<frozen ", *(os.path.dirname(file) + os.sep for file in (os.__file__, sys.executable) if file))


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
    module: str = ""
    """The path of the PyTorch module that was running, such as `encoder.layers.0`, or PopXL's name scope."""
    calls: tuple[str, ...] = ()
    """The `file:line` of each call that led to `source`, innermost first."""

    def changed(self, **fields: object) -> Site:
        """Like `dataclasses.replace`, which is ten times as slow. Every op of a model needs this several times."""
        if fields.items() <= vars(self).items():
            return self
        site = object.__new__(Site)
        vars(site).update(vars(self), **fields)
        return site

    def called_from(self, caller: Site) -> Site:
        """Return the site of this op of a subgraph, as it runs for one call of that graph."""
        if not (caller.source or caller.calls):
            return self
        lines = dict.fromkeys((*self.calls, caller.source, *caller.calls))
        calls = tuple(line for line in lines if line and line != self.source)
        return self.changed(calls=calls)

    def describe(self, op_name: str) -> str:
        """Name an op at this site for a message, as in "MatMul 'logits' at model.py:12, called from train.py:40"."""
        name = f" '{self.name}'" if self.name else ""
        module = "" if self.module in self.name else f" in module '{self.module}'"
        source = f" at {self.source}" if self.source else ""
        calls = f", called from {', '.join(self.calls)}" if self.calls else ""
        part = {"forward": "", "backward": " (backward pass)", "update": " (weight update)"}[self.part]
        return f"{op_name}{name}{module}{source}{calls}{part}"


def callers() -> Iterator[tuple[str, FrameType]]:
    """Yield each frame of the stack with the name of its module, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back


def user_source() -> str:
    """Return `file:line` of the innermost caller that is neither poprep nor an installed library.

    If the application is itself installed, that is the innermost caller outside poprep and popxl-addons.
    """
    installed = ""
    for module, frame in callers():
        if module.partition(".")[0] not in _SKIPPED_PACKAGES:
            file = frame.f_code.co_filename
            if not is_installed(file):
                return f"{file}:{frame.f_lineno}"
            installed = installed or f"{file}:{frame.f_lineno}"
    return installed


@cache
def is_installed(file: str) -> bool:
    return file.startswith(_PYTHON_S_OWN) or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
