"""The debugging checks that the environment asks for."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ipusim.errors import popart_exception


@dataclass(frozen=True)
class Checks:
    sync: bool
    finite: bool
    ignored: list[str]
    """Patterns for the names of variables that may differ between replicas."""


def requested_checks() -> Checks:
    names = set(map(str.lower, _words("POPREP_CHECK")))
    if not names <= {"sync", "finite"}:
        text = os.environ["POPREP_CHECK"]
        raise popart_exception(f"POPREP_CHECK is {text!r}. Set it to sync, finite or sync,finite, or unset it.")
    return Checks("sync" in names, "finite" in names, _words("POPREP_CHECK_IGNORE"))


def _words(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()
