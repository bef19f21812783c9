"""What outlives a run or crosses the host boundary: variables, remote buffers and streams."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ipusim.formats import Overflow
from ipusim.types import Shape, TensorType
from poprep_collectives import Grouping

Role = Literal[
    "weight", "optimizer_state", "accumulator", "hyperparameter", "loss_scale", "seed", "rng_state", "other_state"
]
"""Only checkpoints use "other_state": for a weight of the Program that its model's `state_dict` lacks."""


@dataclass(frozen=True)
class Variable:
    """State that the host can read and write."""

    name: str
    type: TensorType
    """On one replica. For a sharded variable that is one shard, and `type.meta_shape` is the whole shape."""
    grouping: Grouping
    """Replicas of one group are loaded with the same value."""
    shards: int = 1
    """Member i of a group holds shard `i % shards`."""
    sharded: bool = False
    all_replicas: bool = False
    """The host reads back every replica's value rather than one per group."""
    remote: tuple[int, int] | None = None
    """The remote buffer and entry that hold it, if the program reaches it with remote loads and stores."""
    off_chip: bool = False
    """It rests in streaming memory between uses. This changes reports, not values."""
    role: Role = "weight"
    ipu: int | None = None

    @property
    def whole_shape(self) -> Shape:
        return self.type.meta_shape if self.sharded else self.type.shape

    @property
    def holdings(self) -> np.ndarray:
        """For each replica, the number of the value or shard that it is loaded with."""
        return self.grouping.group_of * self.shards + self.grouping.index_of % self.shards

    @property
    def host_shape(self) -> Shape:
        """The shape that the host writes: one unsharded value per group, without that axis for a single group."""
        return (self.grouping.count, *self.whole_shape) if self.grouping.count > 1 else self.whole_shape


@dataclass(frozen=True)
class RemoteBuffer:
    """`entries` slots of streaming memory on each replica."""

    id: int
    type: TensorType
    entries: int


@dataclass(frozen=True)
class Stream:
    name: str
    type: TensorType
    direction: Literal["in", "out"]
    broadcast: bool = False
    """Every replica receives the same data, and the host array has no replica axis."""


@dataclass(frozen=True)
class Numerics:
    """Settings of the floating-point unit."""

    overflow: Overflow = "clip"
    trap: bool = False
    """Raise when an op makes a NaN or an infinity out of finite inputs."""
    rounding_state: str | None = None
    """If set, 16-bit results round stochastically, driven by this uint32[2] variable."""
