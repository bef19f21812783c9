"""The Program: pure dataflow, as plain data. It is what the engine runs and what an executable file stores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ipusim.op import Op
from ipusim.site import Site
from ipusim.state import Numerics, RemoteBuffer, Stream, Variable
from ipusim.types import TensorType
from ipusim.value import Value


class Slot(Value):
    """A value that is assigned once. `name` is the id of the Graph's tensor that it holds, for messages and reports."""

    def __init__(self, type: TensorType, name: str = "", aliases: Sequence[str] = ()) -> None:
        super().__init__(type)
        self.name = name
        self.aliases = tuple(aliases)
        """Its other names: those of its copies, of the module that returns it, or of what it is the gradient of."""

    def add_name(self, name: str) -> None:
        if not self.name:
            self.name = name
        elif name != self.name:
            self.aliases += (name,)

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"


@dataclass(frozen=True, eq=False)
class Instruction:
    op: Op
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    site: Site

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.op.regions

    @property
    def time_steps(self) -> int:
        return self.op.time_steps(*[x.type for x in self.inputs])

    def walk(self) -> Iterator[Instruction]:
        """This instruction and all those nested in it."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def __str__(self) -> str:
        return self.site.describe(self.op.name)


@dataclass(frozen=True, eq=False)
class Region:
    """A closed function: its instructions, in schedule order, read only its parameters and each other's outputs."""

    parameters: tuple[Slot, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[Slot, ...]

    def walk(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for region in instruction.op.regions:
                yield from region.walk()


@dataclass(frozen=True)
class Entry:
    """A region whose parameters are the state named in `reads`, and whose results replace that in `writes`."""

    region: Region
    reads: tuple[str, ...]
    writes: tuple[str, ...]


@dataclass(frozen=True)
class Execution:
    """How a device would run the main entry. It changes reports, not values."""

    batches: int = 1
    accumulation: int = 1
    pipeline_stages: int = 0
    """Forward and backward ones; 0 without pipelining."""
    phases: int = 0
    """Forward and backward execution phases."""
    batch_serialisation: int = 1
    """A micro-batch would run in this many slices."""
    io_tiles: int = 0
    accumulator_shards: tuple[tuple[str, int], ...] = ()
    """Accumulators that a device would shard, and over how many replicas. Here they stay whole."""
    stale_weights: tuple[str, ...] = ()
    """Old weights that a loop carries to stand in for the overlap of a pipeline. No device holds them."""


@dataclass(frozen=True, eq=False)
class Program:
    replicas: int
    entries: Mapping[str, Entry]
    variables: Mapping[str, Variable]
    """State that the host reads and writes. Entries may share other state, which starts as zeros."""
    streams: Mapping[str, Stream]
    buffers: Mapping[int, RemoteBuffer]
    constants: Mapping[str, np.ndarray]
    numerics: Numerics
    execution: Execution = field(default_factory=Execution)


class Literal(Op):
    """The constant that the Program holds under `key`."""

    key: str
    exact = True


class Repeat(Op):
    """Run `body` `count` times. Its results replace its first parameters; the other parameters stay as they are.

    If `conditional`, a replica stops early once its first carried value, a boolean, is false.
    """

    body: Region
    count: int
    conditional: bool = False

    @property
    def regions(self) -> tuple[Region]:  # type: ignore[override]
        return (self.body,)


class Branch(Op):
    """Run one of two regions on the inputs after the first, which is each replica's condition."""

    then: Region
    otherwise: Region

    @property
    def regions(self) -> tuple[Region, Region]:  # type: ignore[override]
        return self.then, self.otherwise
