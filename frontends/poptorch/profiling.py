"""Trace points, which go into the trace of `libpvti` if PVTI_OPTIONS turns it on."""

from __future__ import annotations

from typing import Any

from typing_extensions import Self

import libpvti


class Channel:
    """A named stream of trace points."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._channel = libpvti.createTraceChannel(name)

    def instrument(self, obj: Any, *methods: str) -> Self:
        """Put a trace point around each of these methods of `obj`. If tracing is off, `obj` stays as it is."""
        if libpvti.checkTraceChannel(self._channel):
            libpvti.instrument(obj, methods, self._channel)
        return self

    def tracepoint(self, name: str) -> libpvti.Tracepoint:
        """Return a context that is traced."""
        return libpvti.Tracepoint(self._channel, name)
