"""Which tensors come back to the host, and how often."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from ipusim.errors import popart_exception
from popart.enums import AnchorReturnTypeId, ExchangeStrategy, TileSet

_KINDS = {kind.name.lower(): kind for kind in AnchorReturnTypeId}


class AnchorReturnType:
    """Which of a tensor's values a run returns: "All", "Final", "Sum", or "EveryN" followed by the period."""

    def __init__(self, anchorReturnTypeString: str, *args: Any, **kwargs: Any) -> None:
        """The other arguments are `returnPeriod` (for EveryN only), `tileSet` and `exchangeStrategy`."""
        if args and isinstance(args[0], TileSet):
            args = (None, *args)
        self._set(anchorReturnTypeString, *args, **kwargs)

    def _set(
        self,
        name: str,
        returnPeriod: int | None = None,
        tileSet: TileSet = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
    ) -> None:
        self._kind: Any = name.lower()
        if self._kind not in _KINDS:
            raise popart_exception(f"Invalid anchor return type ID supplied: {name}")
        if self._kind == "everyn" and returnPeriod is None:
            raise popart_exception("Must specify return period with option 'EVERYN'")
        if returnPeriod is not None and returnPeriod <= 0:
            raise popart_exception("Anchor return period must be greater than zero")
        if self._kind != "everyn" and returnPeriod is not None:
            raise popart_exception("A return period should not be supplied for this anchor return type")
        self._period = 1 if returnPeriod is None else operator.index(returnPeriod)
        self._tile_set, self._strategy = tileSet, exchangeStrategy

    def id(self) -> AnchorReturnTypeId:
        """Return the kind, as an AnchorReturnTypeId."""
        return _KINDS[self._kind]

    def rp(self) -> int:
        """Return the period of EveryN. Raise popart_exception for the other kinds."""
        if self._kind != "everyn":
            raise popart_exception("A return period should not be supplied for this anchor return type")
        return self._period

    def tileSet(self) -> TileSet:
        """Return the tiles that a device would send the anchor from."""
        return self._tile_set

    def exchangeStrategy(self) -> ExchangeStrategy:
        """Return when a device would send the anchor."""
        return self._strategy

    def __repr__(self) -> str:
        return f"AnchorReturnType({self.id().name!r}{f', {self._period}' if self._kind == 'everyn' else ''})"


class DataFlow:
    """How many batches one run does, and which tensors, the anchors, it returns.

    `anchorTensors` maps ids to AnchorReturnTypes. It may also be a list of ids, which then share `anchorReturnType`, by
    default "All".
    """

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        anchors = anchorTensors or anchorIds
        if isinstance(anchors, str):
            raise TypeError(f"The anchors are a list of tensor ids or a dict, not one string: use [{anchors!r}].")
        if not isinstance(anchors, Mapping):
            anchors = dict.fromkeys(anchors, anchorReturnType or AnchorReturnType("All"))
        for name, anchor in anchors.items():
            if not isinstance(name, str) or not isinstance(anchor, AnchorReturnType):
                raise TypeError(f"Anchors map a tensor id to an AnchorReturnType, but got {name!r}: {anchor!r}.")
        self._anchors: dict[str, AnchorReturnType] = dict(sorted(anchors.items()))
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, batchesPerStep: int, /) -> None:
        """Set the number of batches in a run. Every EveryN period must divide it."""
        if batchesPerStep <= 0:
            raise popart_exception("'Batches per step' must be greater than zero")
        for anchor in self._anchors.values():
            if anchor._period > batchesPerStep:
                raise popart_exception("Return period must be <= to the number of batches per step")
            if batchesPerStep % anchor._period:
                raise popart_exception("Return period must be a factor of the number of batches per step")
        self._batches = operator.index(batchesPerStep)

    def batchesPerStep(self) -> int:
        """Return the number of batches in a run. In training, each ends with a weight update."""
        return self._batches

    def anchors(self) -> list[str]:
        """Return the anchors' ids, sorted."""
        return list(self._anchors)

    def nAnchors(self) -> int:
        """Return the number of anchors."""
        return len(self._anchors)

    def isAnchored(self, tensorId: str, /) -> bool:
        """Tell whether the tensor is an anchor."""
        return tensorId in self._anchors

    def art(self, tensorId: str, /) -> AnchorReturnType:
        """Return an anchor's AnchorReturnType. Raise popart_exception if the tensor is not an anchor."""
        if tensorId not in self._anchors:
            raise popart_exception(f"Tensor '{tensorId}' is not an anchor. The anchors are {self.anchors()}.")
        return self._anchors[tensorId]
