"""Checking a recording's guards at each call. A deep model has thousands, and nearly all only need the same objects."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from operator import is_
from typing import Any

from poptorch._guards.reads import MISSING, Guard, attributes_of
from poptorch._guards.values import Names


class Checker:
    """Once all guards have held, it compares the objects behind the settled ones in bulk, with no Python for each."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = guards
        self._settle([])

    def failing(self, names: Names) -> Iterator[Guard]:
        """Yield the guards that no longer hold."""
        objects, lengths = self._read()
        is_unchanged = lengths == self._lengths and all(map(is_, objects, self._objects))
        all_hold = True
        for guard in self._others if is_unchanged else self._guards:
            if not guard.holds(names):
                all_hold = False
                yield guard
        if all_hold and not (is_unchanged and self._names):
            self._settle([guard for guard in self._guards if guard.is_settled])

    def _settle(self, settled: list[Guard]) -> None:
        self._owners = list({id(guard.place.owner): guard.place.owner for guard in settled}.values())
        self._attributes = [attributes_of(guard.place.owner) for guard in settled]
        self._names = [guard.place.name for guard in settled]
        self._tables = [guard.value for guard in settled if type(guard.value) in (dict, OrderedDict)]
        # An attribute that its owner lacks comes from the class, so one guard for each class and name checks that.
        inherited = {
            (type(guard.place.owner), name): guard
            for guard, attributes, name in zip(settled, self._attributes, self._names)
            if attributes.get(name, MISSING) is MISSING
        }
        left_out = set(settled).difference(inherited.values())
        self._others = [guard for guard in self._guards if guard not in left_out]
        self._objects, self._lengths = self._read()

    def _read(self) -> tuple[list[Any], list[int]]:
        objects = [
            *map(type, self._owners),
            *map(attributes_of, self._owners),
            *map(dict.get, self._attributes, self._names, repeat(MISSING)),
            *chain.from_iterable(self._tables),
            *chain.from_iterable(map(dict.values, self._tables)),
        ]
        return objects, list(map(len, self._tables))
