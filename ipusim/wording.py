"""Phrases that messages share."""

from collections.abc import Callable, Iterable
from typing import Any


def first_few(items: Iterable[Any], limit: int = 8, spell: Callable[[list[Any]], str] = ", ".join) -> str:
    """List up to `limit` items and count the rest, as in "a, b and 3 more"."""
    items = list(items)
    return spell(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")
