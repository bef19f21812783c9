"""Following the blocks of a model as it runs, and giving each op its IPU and its stage or phase."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ipusim.graph import Ir
from ipusim.site import Site
from poptorch._options.strategies import Place, Strategy
from poptorch.poptorch_core import Error

_BEFORE_ANY_BLOCK = Place(-1, 0)


@dataclass(frozen=True)
class Layout:
    """What one replica's forward pass occupies."""

    ipus: int
    stages: int
    """Runs of stages on one IPU count once. It is 1 unless the strategy pipelines."""
    phases: int


class Placer:
    """Ops before the first block run on IPU 0. After a `with Block` has ended, another block must begin."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self._numbers: dict[str, int] = {}
        self._unnamed = itertools.count()
        self._open: list[Place] = []
        self._current: Place | None = _BEFORE_ANY_BLOCK
        self.last_site = self._site(_BEFORE_ANY_BLOCK)
        """That of the latest op."""

    def restart_ids(self) -> None:
        """Call the next unnamed block "0"."""
        self._unnamed = itertools.count()

    def begin(self, user_id: object, ipu_id: int | None, until_end: bool = False) -> None:
        """Start a block, which lasts until the next one or, if it is a context, until `end`."""
        block = str(next(self._unnamed) if user_id is None else user_id)
        self._current = self.strategy._place(block, ipu_id, self._numbers.setdefault(block, len(self._numbers)))
        if until_end:
            self._open.append(self._current)

    def end(self) -> None:
        """Return to the enclosing context, if there is one."""
        self._open.pop()
        self._current = self._open[-1] if self._open else None

    def reopen(self) -> None:
        """Accept further ops after the last block has ended. They are the recorder's own, and get a place later."""
        self._current = self._current or _BEFORE_ANY_BLOCK

    def site(self, source: str) -> Site:
        """Return the site of an op at this line of the model."""
        if self._current is None:
            raise Error(
                "No active Block: this op comes after a `with poptorch.Block` has ended. Put it in a block too.",
                location=source,
            )
        self.last_site = self._site(self._current)
        return self.last_site

    def finish(self, ir: Ir) -> Layout:
        """Number the stages that have ops consecutively."""
        nodes = [node for graph in ir.graphs.values() for node in graph.nodes if node.site.ipu is not None]
        used = sorted({(node.site.stage or 0, node.site.ipu or 0) for node in nodes})
        ipus = max((ipu for _, ipu in used), default=0) + 1
        if not self.strategy._pipelines:
            return Layout(ipus, 1, len(self.strategy._steps) if self.strategy._phase_ipus else 0)
        runs = itertools.groupby(used, key=lambda place: place[1])
        stages = {place: number for number, (_, run) in enumerate(runs) for place in run}
        for node in nodes:
            node.site = node.site.changed(stage=stages[node.site.stage or 0, node.site.ipu or 0])
        for node in nodes:
            if any(x.producer and (x.producer.site.stage or 0) > (node.site.stage or 0) for x in node.inputs):
                raise Error(
                    f"This op is in pipeline stage {node.site.stage}, but needs a result of a later stage. To return "
                    "to an earlier IPU, use PipelinedExecution(poptorch.AutoStage.AutoIncrement).",
                    location=node.site.source,
                )
        return Layout(ipus, max(stages.values(), default=0) + 1, 0)

    def _site(self, place: Place) -> Site:
        if self.strategy._phase_ipus:
            return Site(ipu=place.ipu, phase=max(place.step, 0))
        return Site(ipu=place.ipu, stage=place.step if self.strategy._pipelines else None)
