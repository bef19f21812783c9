"""Copies between the IPUs of a replica."""

from __future__ import annotations

from dataclasses import replace

from ipusim.graph import Graph, Node, Tensor
from ipusim.ops.transfer import IpuCopy
from poprep.compiler.training.editing import rewire


def insert_copies(graph: Graph) -> None:
    """Copy each tensor once to every other IPU that reads it. In a pipeline it passes through the stages between.

    Constants and variables with no IPU, such as hyper-parameters, are present everywhere.
    """
    ipu_of_stage = {node.site.stage: node.site.ipu for node in graph.nodes if node.site.stage is not None}
    copies: dict[tuple[Tensor, int | None], Tensor] = {}

    def local(node: Node, x: Tensor) -> Tensor:
        source = x.producer.site.ipu if x.producer else x.variable.ipu if x.variable else None
        target = node.site
        if source is None or target.ipu in (None, source):
            return x
        if (x, target.ipu) not in copies:
            first = x.producer.site.stage if x.producer else None
            between = range(first + 1, target.stage) if first is not None and target.stage is not None else ()
            carried = copies[x, source] = x
            for ipu, stage in [*((ipu_of_stage.get(stage), stage) for stage in between), (target.ipu, target.stage)]:
                if ipu is not None:
                    if (x, ipu) not in copies:
                        site = replace(target, ipu=ipu, stage=stage, recompute=False, off_chip=False)
                        copy = graph.add(IpuCopy(source, ipu), [carried], site, names=[f"{x.id}_c{ipu}"])
                        copies[x, ipu] = copy.outputs[0]
                    carried, source = copies[x, ipu], ipu
        return copies[x, target.ipu]

    rewire(graph, local)
