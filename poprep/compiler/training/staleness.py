"""Which weights a micro-batch sees in a pipeline that updates them after every micro-batch.

On a device stage j handles micro-batch m in cycle m + j, so a weight that is updated in stage b has had
max(0, m - (b - j)) updates when stage j reads it. Here micro-batches run one after another, and each reader is given
the weight as it was that many updates ago. The values are the same, and old weights are shared by all replicas,
whereas the activations of micro-batches in flight would not be.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from ipusim.graph import Graph, Node, Tensor
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Identity
from ipusim.site import Site
from ipusim.value import Value
from poprep.compiler import reserved
from poprep.compiler.training.editing import assign, redirect, rewire, walk
from poprep.compiler.training.run import Run
from poprep.compiler.training.sharding import whole


def delay_weights(run: Run, updated_at: Mapping[Tensor, Site]) -> list[str]:
    """Connect the micro-batch's readers to old weights, and return the names of those. Updates come afterwards."""
    names = []
    for weight, site in updated_at.items():
        current = run.gathered.get(weight, weight)
        readers = (node for node in current.consumers if node.graph is run.micro_batch)
        delays = {node: cast(int, site.stage) - cast(int, node.site.stage) for node in readers}
        if (depth := max(delays.values(), default=0)) < 1:
            continue
        with run.in_main(site) as main:  # The pipeline drains at the end of each run.
            first = whole(weight)
            olds = [main.add(Identity(), [first], names=[reserved.STALE + weight.id]).outputs[0] for _ in range(depth)]
        versions = [current, *olds]
        for node, delay in delays.items():
            redirect([node], current, versions[max(delay, 0)])
        with run.micro_batch.building(site):
            for age in range(depth, 0, -1):
                assign(versions[age], versions[age - 1])
        names += [old.id for old in olds]
    return names


def stash_matmul_weights(graph: Graph) -> None:
    """PopART reshapes a matmul's operands to rank 3, so its backward pass reads a stash rather than the variable."""

    def operand(node: Node, x: Tensor) -> Value:
        reshaped = isinstance(node.op, MatMul) and min(x.rank for x in node.inputs) < 3
        return Identity()(x) if reshaped else x

    for inner in dict.fromkeys(node.graph for node in walk(graph.nodes)):
        rewire(inner, operand)


class Recomputer:
    """Makes marked tensors again in the backward pass, where the weights are newer than the forward pass's.

    When weights are not stale that would change no value, so the marks are left for reports alone.
    """

    def __init__(self, graph: Graph, enabled: bool) -> None:
        self.graph = graph
        self.enabled = enabled
        self.copies: dict[Tensor, Tensor] = {}

    def value(self, tensor: Tensor) -> Tensor:
        """Return what the backward op that is being built should read for a forward tensor."""
        if not self._is_recomputed(tensor):
            return tensor
        pending, needed = [tensor], set()
        while pending:
            if self._is_recomputed(x := pending.pop()) and x not in self.copies and x.producer not in needed:
                needed.add(cast(Node, x.producer))
                pending += cast(Node, x.producer).inputs
        for node in sorted(needed, key=lambda node: node.serial):
            site = replace(node.site, part="backward", recompute=False)
            clone = self.graph.clone_node(node, [self.copies.get(x, x) for x in node.inputs], site)
            self.copies.update(zip(node.outputs, clone.outputs))
        return self.copies[tensor]

    def is_needed(self, tensor: Tensor) -> bool:
        """Tell whether the backward pass reads the forward tensor, or what stands for it."""
        return any(node.site.part == "backward" for node in self.copies.get(tensor, tensor).consumers)

    def finish(self) -> None:
        """The backward pass now holds the recomputation itself, so reports must not add it."""
        if self.enabled:
            for node in self.graph.nodes:
                node.site = replace(node.site, recompute=False)

    def _is_recomputed(self, tensor: Tensor) -> bool:
        """A stage keeps its inputs, so only what it made itself is made again."""
        node = tensor.producer
        return bool(self.enabled and node and node.site.recompute and node.site.stage == self.graph.site.stage)
