"""How a gradient graph connects to its forward graph, by id."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum


class ExpectedConnectionType(Enum):
    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


@dataclass(frozen=True)
class ExpectedConnection:
    fwdId: str
    type: ExpectedConnectionType


@dataclass(frozen=True)
class BwdGraphInfo:
    bwdGraphId: str
    expectedInputs: Sequence[ExpectedConnection]
    expectedOutputs: Sequence[ExpectedConnection]
