"""The loops of one `run`: batches, each of micro-batches and then a weight update."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace

from ipusim.graph import Graph, Node, Tensor
from ipusim.ops.control import Loop
from ipusim.site import MAIN, Site
from poprep.compiler.training.editing import rewire
from poprep.compiler.training.sharding import whole


class Run:
    """One entry of the Program, under construction. Ops run in the order in which they are added to each graph."""

    def __init__(
        self, micro_batch: Graph, tensors: dict[str, Tensor], batches: int, accumulation: int | None, entry: str = MAIN
    ) -> None:
        self.ir = micro_batch.ir
        self.micro_batch = micro_batch
        self.batch = micro_batch if accumulation is None else self.ir.add_graph("batch")
        self.tensors = dict(tensors)
        """What can be anchored, besides variables."""
        self.batches = batches
        self.accumulation = accumulation
        self.entry = entry
        self.gathered: dict[Tensor, Tensor] = {}
        """For sharded variables that micro-batches use, the whole value. It is gathered once in each batch."""

    def in_main(self, site: Site) -> AbstractContextManager[Graph]:
        """Add ops that run once: before the batches, or after them once `close` has been called."""
        return self.ir.main.building(replace(site, entry=self.entry, stage=None))

    def gather(self, variable: Tensor, site: Site) -> Tensor:
        """Return what micro-batches should use for the variable. Call it before `end_micro_batch`."""
        if not (variable.variable and variable.variable.sharded):
            return variable
        if variable not in self.gathered:
            stage = site.stage if self.accumulation is None else None
            with self.batch.building(Site(ipu=variable.variable.ipu, stage=stage, phase=site.phase)):
                self.gathered[variable] = whole(variable)
        return self.gathered[variable]

    def gather_weights(self) -> None:
        """Make the micro-batch's ops read the whole value of each sharded variable."""

        def readable(node: Node, x: Tensor) -> Tensor:
            return self.gather(x, node.site)

        rewire(self.micro_batch, readable)

    def end_micro_batch(self) -> None:
        """From now on, what is added to `batch` runs after its micro-batches."""
        if self.accumulation is not None:
            self.batch.add(Loop(self.micro_batch, self.accumulation), [], Site())

    def close(self) -> None:
        """Add the loop over batches to the main graph."""
        self.ir.main.add(Loop(self.batch, self.batches), [], Site(entry=self.entry))
