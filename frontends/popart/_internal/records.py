"""Settings objects that behave like the C++ structs behind PopART's: typed fields, assigned by value."""

from __future__ import annotations

import copy
import logging
import operator
import os
from collections.abc import Callable, Mapping
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints


class Record:
    """The base of a dataclass with slots. A misspelt field or a wrong type fails at the assignment."""

    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if (kind := _field_types(type(self)).get(name)) is not None:
            try:
                value = _converted(value, kind)
            except (TypeError, ValueError):
                expected = kind if get_origin(kind) else kind.__name__
                raise TypeError(f"{type(self).__name__}.{name} takes {expected}, but was given {value!r}.") from None
        object.__setattr__(self, name, value)


def deprecated_alias(old: str, name: str) -> Any:
    """The former name of a field."""

    def assign(record: Record, value: Any) -> None:
        logging.getLogger("popart.session").warning(f"The option {old} has been deprecated. Use {name} instead.")
        setattr(record, name, value)

    # From Python 3.13 `dataclass(slots=True)` inspects each property's getter, which must be a function.
    return property(lambda record: getattr(record, name), assign, doc=f"The deprecated name of `{name}`.")


_field_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def _converted(value: Any, kind: Any) -> Any:
    container, items = get_origin(kind), get_args(kind)
    if container is UnionType:
        return None if value is None else _converted(value, items[0])
    if container is dict and isinstance(value, Mapping):
        return {_converted(key, items[0]): _converted(item, items[1]) for key, item in value.items()}
    if kind is str:
        return os.fsdecode(value)
    if isinstance(value, str) or container is dict:
        raise TypeError
    if container:
        return container(_converted(item, items[0]) for item in value)
    if kind in (int, bool, float):
        return operator.index(value) if kind is int else kind(value)
    if not isinstance(value, kind):
        raise TypeError
    return copy.deepcopy(value)
