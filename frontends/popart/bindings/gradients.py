"""How a gradient graph connects to its forward graph, by id."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum


class ExpectedConnectionType(Enum):
    """Whether a gradient graph's input or output is a forward tensor itself, or that tensor's gradient."""

    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


@dataclass(frozen=True)
class ExpectedConnection:
    """The forward tensor that one input or output of a gradient graph stands for."""

    fwdId: str
    type: ExpectedConnectionType


@dataclass(frozen=True)
class BwdGraphInfo:
    """A gradient graph, and what each of its inputs and outputs stands for."""

    bwdGraphId: str
    expectedInputs: Sequence[ExpectedConnection]
    expectedOutputs: Sequence[ExpectedConnection]
