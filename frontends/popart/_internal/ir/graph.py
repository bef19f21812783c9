"""Irs and ops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ipusim import graph as core

if TYPE_CHECKING:
    from popart import SessionOptions


class Ir(core.Ir):
    """`owner` is the `popxl.Ir`, so that every tensor leads back to it."""

    def __init__(self, owner: Any = None) -> None:
        from popart import SessionOptions  # `popart` itself imports this package.

        super().__init__()
        self.owner = owner
        self._options = SessionOptions()

    def getSessionOptions(self) -> SessionOptions:
        return self._options


class Op:
    def __init__(self, node: core.Node) -> None:
        self._node = node
