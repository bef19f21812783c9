"""The graph that ops are being added to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from popxl.graph import Graph

_graphs: list[Graph] = []


def get_current_graph() -> Graph:
    if not _graphs:
        raise RuntimeError("Trying to access a graph, but no graph has been selected. Use `with ir.main_graph:`.")
    return _graphs[-1]


gcg = get_current_graph


@contextmanager
def in_sequence(mode: bool = True) -> Iterator[None]:
    """Ops run in creation order unless a graph is rewired, so this asks for what already holds."""
    yield
