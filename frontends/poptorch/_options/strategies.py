"""Execution strategies: which stage, phase and IPU each block of a model gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from typing_extensions import Self

from poptorch._options.store import count, member, require
from poptorch.enums import AutoStage, Liveness


class Place(NamedTuple):
    """Where a block runs."""

    step: int
    """Its stage or its phase."""
    ipu: int


class Stage:
    """Blocks, given by their `user_id`s, that run together on one IPU."""

    def __init__(self, *block_ids: Any) -> None:
        self._blocks = [str(block) for block in block_ids]
        self._ipu: int | None = None

    @property
    def blocks(self) -> list[str]:
        """The blocks' ids."""
        return self._blocks

    def ipu(self, ipu: int) -> Stage:
        """Put the stage on this IPU, whatever its blocks' own `ipu_id`s."""
        self._ipu = count(ipu, "An IPU's number", 0)
        return self

    def __repr__(self) -> str:
        return f"Stage({', '.join(map(repr, self._blocks))})" + ("" if self._ipu is None else f".ipu({self._ipu})")


class Phase:
    """Stages that run side by side. Block ids that are given directly form one stage."""

    def __init__(self, *arg: Any) -> None:
        are_stages = [isinstance(item, Stage) for item in arg]
        require(all(are_stages) or not any(are_stages), f"A Phase takes either Stages or block ids, not both: {arg}")
        self.stages: list[Stage] = list(arg) if all(are_stages) else [Stage(*arg)]

    def stage(self, idx: int) -> Stage:
        """Return the stage at this position."""
        return self.stages[idx]

    def ipus(self, *ipus: int) -> None:
        """Give each stage its IPU."""
        require(len(ipus) == len(self.stages), f"The phase has {len(self.stages)} stages, but got {len(ipus)} IPUs.")
        for stage, ipu in zip(self.stages, ipus):
            stage.ipu(ipu)

    def __repr__(self) -> str:
        return f"Phase({', '.join(map(repr, self.stages))})"


class Strategy:
    """The base of the four strategies."""

    _pipelines = False
    _phase_ipus = 0
    """How many groups of IPUs the phases take turns on, or 0 for a strategy without phases."""

    def __init__(self, steps: Sequence[Phase]) -> None:
        self._steps = list(steps)
        blocks = [block for step in steps for stage in step.stages for block in stage.blocks]
        repeated = sorted({block for block in blocks if blocks.count(block) > 1})
        require(not repeated, f"The blocks {repeated} are in more than one stage.")

    def stage(self, block_id: Any) -> Stage:
        """Return the stage that holds this block."""
        return self._find(str(block_id))[2]

    def _place(self, block: str, ipu_id: int | None, number: int) -> Place:
        """`number` counts the distinct blocks in the order in which they run."""
        step, position, stage = self._find(block)
        by_default = position * self._phase_ipus + step % self._phase_ipus if self._phase_ipus else step
        return Place(step, next(ipu for ipu in (stage._ipu, ipu_id, by_default) if ipu is not None))

    def _find(self, block: str) -> tuple[int, int, Stage]:
        for number, step in enumerate(self._steps):
            for position, stage in enumerate(step.stages):
                if block in stage.blocks:
                    return number, position, stage
        raise AssertionError(f"Unknown block '{block}': it is in no stage of {self}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._steps))})"


class PipelinedExecution(Strategy):
    """Each IPU passes a micro-batch on and starts the next. This is the default strategy.

    The arguments are Stages or block ids in running order, or one AutoStage.
    """

    _pipelines = True

    def __init__(self, *args: Any) -> None:
        self._automatic = AutoStage.SameAsIpu
        if len(args) == 1 and isinstance(args[0], AutoStage):
            self._automatic, args = args[0], ()
        super().__init__([Phase(item) for item in args])

    def _place(self, block: str, ipu_id: int | None, number: int) -> Place:
        if self._steps:
            return super()._place(block, ipu_id, number)
        ipu = number if ipu_id is None else ipu_id
        return Place(ipu if self._automatic is AutoStage.SameAsIpu else number, ipu)

    def __repr__(self) -> str:
        return super().__repr__() if self._steps else f"{type(self).__name__}(AutoStage.{self._automatic.name})"


class ShardedExecution(PipelinedExecution):
    """One micro-batch at a time goes through the IPUs. The arguments are those of PipelinedExecution."""

    _pipelines = False


class _PhasedExecution(Strategy):
    def __init__(self, *phases: Any) -> None:
        super().__init__(
            [x if isinstance(x, Phase) else Phase(*x) if isinstance(x, list | tuple) else Phase(x) for x in phases]
        )

    def phase(self, phase: int) -> Phase:
        """Return the phase at this position."""
        return self._steps[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        """Start the backward pass in a phase of its own. It has no effect."""
        return self


class SerialPhasedExecution(_PhasedExecution):
    """Phases run one after another on the same IPUs, with their tensors in streaming memory between uses.

    Each argument is a Phase, a Stage, or a list of Stages or block ids.
    """

    _phase_ipus = 1

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        """Choose how long a phase's tensors stay on the chip. It has no effect."""
        member(liveness, Liveness)
        return self


class ParallelPhasedExecution(_PhasedExecution):
    """Even phases run on even IPUs and odd phases on odd ones, so that one group loads while the other computes."""

    _phase_ipus = 2

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        """Store the last phase's tensors before the backward pass. It has no effect."""
        return self

    def _place(self, block: str, ipu_id: int | None, number: int) -> Place:
        place = super()._place(block, ipu_id, number)
        require(
            place.step % 2 == place.ipu % 2,
            "When phases are executed in parallel, even phases must run on even IPUs and odd phases on odd IPUs, but "
            f"block '{block}' is in phase {place.step} on IPU {place.ipu}.",
        )
        return place
