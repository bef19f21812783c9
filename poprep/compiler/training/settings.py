"""Everything that decides how a forward model becomes a `run`, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from poprep.compiler.optimizers.base import Batching, Optimizer


@dataclass(frozen=True)
class Anchor:
    """Which of a tensor's values a run returns."""

    kind: Literal["all", "final", "sum"] = "all"
    period: int | None = None
    """For EveryN: only every n-th micro-batch is returned."""


@dataclass(frozen=True)
class Location:
    """The sizes, in elements, from which tensors rest off chip and are sharded. None means never."""

    off_chip_from: int | None = None
    sharded_from: int | None = None
    shards: int | None = None
    """The size of the sharding domain, by default the whole replica group."""

    def is_off_chip(self, elements: int) -> bool:
        """Tell whether a tensor of this size rests in streaming memory."""
        return self.off_chip_from is not None and elements >= self.off_chip_from

    def is_sharded(self, elements: int) -> bool:
        """Tell whether a tensor of this size is sharded."""
        return self.sharded_from is not None and elements >= self.sharded_from


@dataclass(frozen=True)
class Locations:
    """The Location of each kind of tensor, and of single tensors that differ from their kind."""

    by_role: Mapping[str, Location] = field(default_factory=dict)
    """For "activation", and for the roles of variables."""
    by_name: Mapping[str, Location] = field(default_factory=dict)

    def of(self, name: str, role: str) -> Location:
        """Return the tensor's own Location if it has one, and otherwise that of its role."""
        return self.by_name.get(name) or self.by_role.get(role, Location())


@dataclass(frozen=True)
class Placement:
    """How ops are spread over a replica's IPUs, pipeline stages and execution phases."""

    ipus: int = 1
    """What the device has for each replica."""
    mode: Literal["off", "manual", "auto", "phases"] = "off"
    split_ratios: tuple[float, ...] = ()
    pipelining: Literal["implicit", "explicit"] | None = None
    phases: int = 0
    phase_ipus: int = 2
    """Execution phases take turns on this many IPUs."""


@dataclass(frozen=True)
class AutomaticScaling:
    """The settings of automatic loss scaling."""

    tracked: Literal["all", "products"] | tuple[str, ...]
    """The gradients to watch: those that most ops make, those of matmuls and convolutions, or these tensors'."""
    edge: float
    """Magnitudes from this share of their type's largest on count as large."""
    threshold: float
    """The share of large magnitudes above which the scale is halved."""
    period: int


Recomputation = Literal["standard", "norms", "pipeline", "all"]


@dataclass(frozen=True)
class StepSettings:
    """The input of `build_program`, besides the model. Without an optimizer it describes inference."""

    batches: int = 1
    anchors: Mapping[str, Anchor] = field(default_factory=dict)
    loss: str | None = None
    optimizer: Optimizer | None = None
    batching: Batching = field(default_factory=Batching)
    locations: Locations = field(default_factory=Locations)
    placement: Placement = field(default_factory=Placement)
    recomputation: Recomputation | None = None
    float32_loss_scale: bool = False
    """The scale of a float16 loss is not rounded to float16."""
    automatic_scaling: AutomaticScaling | None = None
    forward_only: bool = False
    """Add an entry that runs only the forward pass."""
    batch_slices: int = 1
    io_tiles: int = 0

    def transfers(self, anchor: str) -> tuple[int, int]:
        """Return for how many batches of a run, and micro-batches of each, the host gets an anchor's value."""
        kind, period = self.anchors[anchor].kind, self.anchors[anchor].period or 1
        return (self.batches // period, self.batching.micro_batches) if kind == "all" else (1, 1)

    @property
    def has_stale_weights(self) -> bool:
        """Weights change while micro-batches are in flight."""
        return bool(self.optimizer and self.placement.pipelining and self.batching.accumulation is None)
