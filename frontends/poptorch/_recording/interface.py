"""How a program meets Python: where its inputs come from, and where its outputs go."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from poptorch._guards.reads import Write
from poptorch._recording.placing import Layout


class Kept(NamedTuple):
    """A result that `forward` leaves in an attribute or a container."""

    name: str
    dtype: torch.dtype
    depends_on_inputs: bool


@dataclass
class Interface:
    """Tensors are given by their names in the program."""

    layout: Layout
    inputs: dict[str, str]
    """By their paths among the arguments."""
    written_inputs: dict[str, str]
    """The last value of each input that `forward` writes to, by its path."""
    result: Any
    """What `forward` returned, with placeholders for its tensors."""
    outputs: list[str | torch.Tensor]
    """For each of those tensors its name or, if it is a constant, its value."""
    fixed_buffers: dict[str, int | None]
    """The checksum of each buffer whose values `forward` read in Python."""
    rebound: list[str] = field(default_factory=list)
    """The weights in whose place `forward` puts a new tensor."""
    writes: list[tuple[Write, list[Kept | torch.Tensor]]] = field(default_factory=list)
    """Its changes to Python state, each with the tensors in its value."""
