"""Which tensors come back to the host, and how often."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from ipusim.errors import popart_exception
from poprep.training.step import AnchorKind


class AnchorReturnType:
    def __init__(self, anchorReturnTypeString: str) -> None:
        if anchorReturnTypeString.lower() not in ("all", "final", "sum"):
            raise popart_exception(f"Invalid anchor return type '{anchorReturnTypeString}': use All, Final or Sum.")
        self._kind = cast(AnchorKind, anchorReturnTypeString.lower())


class DataFlow:
    def __init__(self, batchesPerStep: int, anchorTensors: Mapping[str, AnchorReturnType] | Sequence[str]) -> None:
        self._batches = batchesPerStep
        if not isinstance(anchorTensors, Mapping):
            anchorTensors = dict.fromkeys(anchorTensors, AnchorReturnType("All"))
        self._anchors = dict(anchorTensors)
