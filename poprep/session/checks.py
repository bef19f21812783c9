"""The debugging checks that the environment asks for."""

from __future__ import annotations

from dataclasses import dataclass

from ipusim.errors import popart_exception
from poprep_collectives.settings import CHECK, CHECK_IGNORE


@dataclass(frozen=True)
class Checks:
    sync: bool
    finite: bool
    ignored: list[str]
    """Patterns for the names of variables that may differ between replicas."""


def requested_checks() -> Checks:
    names = set(CHECK.text.lower().replace(",", " ").split())
    if not names <= {"sync", "finite"}:
        raise popart_exception(CHECK.refusal())
    return Checks("sync" in names, "finite" in names, CHECK_IGNORE.text.replace(",", " ").split())
