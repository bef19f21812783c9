"""A schedule as a device sees it: steps that read and write buffers, in nested blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ipusim.cost.products import Product
from ipusim.op import Op
from ipusim.ops.collective import AllReduce
from ipusim.ops.elementwise import Elementwise
from ipusim.ops.transfer import IpuCopy
from ipusim.site import Site
from ipusim.types import TensorType
from poprep_collectives.shards import shard_length

Kind = Literal["weight", "optimizer_state", "accumulator", "constant", "other_state", "stash", "activation", "gradient"]


def works_in_place(op: Op) -> bool:
    """Tell whether a device could write the op's result over an input of the same size."""
    return isinstance(op, Elementwise | AllReduce) or op.overwrites is not None


@dataclass(eq=False)
class Buffer:
    """The storage of a tensor and its views."""

    name: str
    type: TensorType
    kind: Kind
    ipu: int | None = None
    """With None, each IPU that touches it has a copy."""
    source: str = ""
    resident: bool = False
    """It outlives a run."""
    carried: bool = False
    """A loop passes it from one iteration to the next."""
    off_chip: bool = False
    shards: int = 1
    entries: int = 1
    stage: int | None = None
    """For a stash, the pipeline stage that fills it."""

    @property
    def nbytes(self) -> int:
        """The bytes that one replica holds: its shard, in every entry of a stash."""
        return shard_length(self.type.size, self.shards) * self.type.dtype.itemsize * self.entries


@dataclass(eq=False)
class DeviceStep:
    """One op that a device runs, with the buffers that it reads and writes."""

    op: Op
    site: Site
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    operand: TensorType | None = None
    """The first input, or else output: what a transfer moves, or the format that arithmetic runs in."""
    subject: str = ""
    """The operand's name."""
    flops: int = 0
    memory_traffic: int = 0
    product: Product | None = None
    """Its shape, if it is a matrix product or a convolution."""
    entry: int | None = None
    """The entry that a remote load or store reaches, if that is a constant."""
    repeats_forward: bool = False
    blocks: tuple[Repetition, ...] = ()
    """A loop's body, or two branches. The step itself only passes in the values that they change."""

    @property
    def ipu(self) -> int:
        """The IPU that holds its outputs."""
        return self.op.destination if isinstance(self.op, IpuCopy) else self.site.ipu or 0

    @property
    def input_ipu(self) -> int:
        """The IPU that holds its inputs."""
        return self.op.source if isinstance(self.op, IpuCopy) else self.ipu

    def walk(self) -> Iterator[DeviceStep]:
        """Yield this step and all those nested in it."""
        yield self
        for block in self.blocks:
            for step in block.steps:
                yield from step.walk()


@dataclass(eq=False)
class Repetition:
    """Steps that run in order, `count` times."""

    steps: list[DeviceStep]
    count: int = 1
    pipelined: bool = False
    """Its iterations are micro-batches, which overlap."""

    def walk(self, times: int = 1) -> Iterator[tuple[DeviceStep, int]]:
        """Every step, with how often it runs."""
        for step in self.steps:
            yield step, times * self.count
            for block in step.blocks:
                yield from block.walk(times * self.count)

    def nested(self) -> Iterator[Repetition]:
        """This block and all those in it, outermost first."""
        yield self
        for step in self.steps:
            for block in step.blocks:
                yield from block.nested()


@dataclass(eq=False)
class Schedule:
    """All that one replica does and holds in a run."""

    main: Repetition
    state: list[Buffer] = field(default_factory=list)
    """Variables and constants."""
    parked: list[Buffer] = field(default_factory=list)
    """Activations that wait in streaming memory."""
    remote: dict[int, Buffer] = field(default_factory=dict)
    """The Program's remote buffers, by id."""
    loop_inputs: list[tuple[Buffer, Buffer]] = field(default_factory=list)
    """Each buffer that is passed into a loop, with the buffer that the loop carries it in."""

    @property
    def ipus(self) -> int:
        """How many IPUs a replica uses."""
        of_steps = (max(step.ipu, step.input_ipu) for step, _ in self.main.walk())
        return 1 + max([0, *of_steps, *(buffer.ipu or 0 for buffer in self.state)])
