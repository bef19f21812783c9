"""Confining part of the program to some of the ranks, as `popdist.execute_on_instances` does."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from poprep_collectives.errors import CollectiveError

_confinements: list[frozenset[int]] = []


@contextmanager
def confined_to(ranks: Collection[int]) -> Iterator[None]:
    """Inside the block, only `ranks` take part in session calls, and needing any other is an error."""
    _confinements.append(frozenset(ranks))
    try:
        yield
    finally:
        _confinements.pop()


def participants(size: int) -> list[int]:
    """The ranks, of a job of `size`, that are inside every open `confined_to` block."""
    return sorted(set(range(size)).intersection(*_confinements))


def check_reachable(peers: Collection[int], label: str) -> None:
    """Refuse to wait for ranks that an open `confined_to` block leaves out."""
    for ranks in _confinements:
        if outside := sorted(set(peers) - ranks):
            raise CollectiveError(
                f"Inside execute_on_instances({set(ranks)}), {label} needs instance {', '.join(map(str, outside))} "
                "as well. Make that call on all instances, before execute_on_instances."
            )
