"""Names and source lines for the ops that a program builds."""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path
from typing import Any

from ipusim.site import user_source
from ipusim.types import check
from poprep.files.atomic import replacing

_ids = itertools.count(1)
_logs: dict[Path, list[dict[str, Any]]] = {}
"""The contexts that each open debug file has collected."""


class SourceLocation:
    """A line of a program, to show in messages instead of the line that added the op."""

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
    """A record about one step of building, written to the file of `initializePoplarDebugInfo`."""

    def __init__(self, debugContext: DebugContext | str, layer: str) -> None:
        self._context = as_context(debugContext)
        self._values = record(self._context, layer)

    def getId(self) -> int:
        """Return the record's number, which is unique in this process."""
        return self._values["id"]

    def setValue(self, name: str, value: Any) -> bool:
        """Add a value to the record, unless the name is taken. Return whether it was added."""
        new = name not in self._values
        self._values.setdefault(name, value)
        return new


def as_context(context: DebugContext | DebugInfo | str) -> DebugContext:
    """Return the DebugContext that a `debugContext` argument stands for."""
    return context if isinstance(context, DebugContext) else DebugContext(context)


def record(context: DebugContext, layer: str, **values: Any) -> dict[str, Any]:
    """Add an entry to every open debug file, and return it so that it can be extended."""
    entry = {"id": next(_ids), "layer": layer, "name": context._name, "location": context._source, **values}
    for entries in _logs.values():
        entries.append(entry)
    return entry


def initializePoplarDebugInfo(filename: str | os.PathLike[str], format: str = "json") -> None:
    """Collect each DebugInfo, and each node that a Builder adds, until `closePoplarDebugInfo` writes the file."""
    check(format == "json", f"Debug information can be written as 'json', but not as {format!r}.")
    _logs[Path(filename).absolute()] = []


def closePoplarDebugInfo() -> None:
    """Write the files that `initializePoplarDebugInfo` opened, and stop collecting."""
    while _logs:
        file, entries = _logs.popitem()
        with replacing(file) as temporary:
            temporary.write_text(json.dumps({"contexts": entries}, default=str))
