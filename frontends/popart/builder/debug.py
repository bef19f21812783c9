"""Names and source lines for the ops that a program builds."""

from __future__ import annotations

import itertools
from typing import Any

from ipusim.site import user_source


class SourceLocation:
    def __init__(self, functionName: str, fileName: str, lineNumber: int) -> None:
        self._function = functionName
        self._source = f"{fileName}:{lineNumber}"


class DebugContext:
    """`DebugContext([debugInfo,] [name,] [loc])`. It is accepted wherever a `debugContext` string is."""

    def __init__(
        self, *arguments: Any, debugInfo: DebugInfo | None = None, name: str = "", loc: SourceLocation | None = None
    ) -> None:
        for argument in arguments:
            if isinstance(argument, DebugInfo):
                debugInfo = argument
            elif isinstance(argument, SourceLocation):
                loc = argument
            elif isinstance(argument, str):
                name = argument
            else:
                raise TypeError(f"A DebugContext takes a DebugInfo, a name and a SourceLocation, not {argument!r}.")
        self._name: str = "/".join(filter(None, [debugInfo._context._name if debugInfo else "", name]))
        self._source = loc._source if loc else user_source()


class DebugInfo:
    _ids = itertools.count(1)

    def __init__(self, debugContext: DebugContext | str, layer: str) -> None:
        self._context = as_context(debugContext)
        self._values: dict[str, Any] = {"layer": layer}
        self._id = next(self._ids)

    def getId(self) -> int:
        return self._id

    def setValue(self, name: str, value: Any) -> bool:
        """Return whether the name was new. A value that is set already stays."""
        new = name not in self._values
        self._values.setdefault(name, value)
        return new


def as_context(context: DebugContext | DebugInfo | str) -> DebugContext:
    return context if isinstance(context, DebugContext) else DebugContext(context)
