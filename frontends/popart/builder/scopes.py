"""The context managers that a Builder's annotations return. Each may be entered again and again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Scopes:
    """The blocks that a Builder is inside, from the outermost on."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.layers: list[Mapping[str, Any]] = [{}]

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The attributes that the open blocks give to a new node."""
        return self.layers[-1]


class AttributeContextManager:
    """Gives one attribute to each op that is added inside its `with` block."""

    def __init__(self, scopes: Scopes, name: str, value: Any) -> None:
        self._scopes, self._name, self._value = scopes, name, value

    def __enter__(self) -> AttributeContextManager:
        self._scopes.layers.append({**self._scopes.attributes, self._name: self._nested_value()})
        return self

    def __exit__(self, type: object, value: object, traceback: object, /) -> None:
        self._scopes.layers.pop()

    def _nested_value(self) -> Any:
        return self._value


class KeyValueContextManager(AttributeContextManager):
    """Its value is a list of keys and values, which adds to those of the blocks around it."""

    def _nested_value(self) -> Any:
        return [*self._scopes.attributes.get(self._name, []), *self._value]


class NameContextManager:
    """Puts a name before the id of each tensor that is added inside its `with` block."""

    def __init__(self, scopes: Scopes, name: str) -> None:
        self._scopes, self._name = scopes, name

    def __enter__(self) -> NameContextManager:
        self._scopes.names.append(self._name)
        return self

    def __exit__(self, type: object, value: object, traceback: object, /) -> None:
        self._scopes.names.pop()
