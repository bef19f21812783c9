"""Trace points for PopVision's system analyser. There is none to receive them, so they have no effect."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from typing_extensions import Self


class Channel:
    """A named stream of trace points."""

    def __init__(self, name: str) -> None:
        self.name = name

    def instrument(self, obj: Any, *methods: str) -> Self:
        """Ask for a trace point around each of these methods of `obj`."""
        return self

    def tracepoint(self, name: str) -> AbstractContextManager[None]:
        """Return a context that would be traced."""
        return nullcontext()
