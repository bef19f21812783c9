"""Pipeline stages, and what a model must satisfy to be pipelined."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ipusim.errors import popart_exception
from ipusim.graph import Graph, Node, Tensor
from ipusim.notes import Origin
from ipusim.wording import first_few
from poprep.compiler.training.settings import StepSettings


def describe(node: Node) -> str:
    """The user's op, as PopART prints it."""
    inputs, outputs = (tuple(x.id for x in tensors) for tensors in (node.inputs, node.outputs))
    origin = node.origin or Origin(node.op.name, "other", inputs, outputs)
    name = node.site.name or origin.operation
    return f"Op({name}, inputs=[{', '.join(origin.inputs)}], outputs=[{', '.join(origin.outputs)}])"


def assign_stages(ops: Sequence[Sequence[Node]]) -> int:
    """Number the stages from 0, with neighbours on one IPU merged, and return their count."""
    firsts = [nodes[0] for nodes in ops]
    missing = [node for node in firsts if node.site.stage is None]
    if 0 < len(missing) < len(ops):
        raise popart_exception(
            "Only some ops have had their pipeline stage set. Give one to every op or to none. These have none: "
            f"{first_few(map(describe, missing))}."
        )
    stages = [(node.site.ipu if missing else node.site.stage) or 0 for node in firsts]
    owners: dict[int, Node] = {}
    for node, stage in zip(firsts, stages):
        if (other := owners.setdefault(stage, node)).site.ipu != node.site.ipu:
            raise popart_exception(
                f"Ops {describe(other)} and {describe(node)} have the same pipeline stage {stage}, but different "
                f"virtual graph ids {other.site.ipu} and {node.site.ipu}. All ops with the same pipeline stage must "
                "also have the same virtual graph id."
            )
    used = sorted(owners)
    if used and used[-1] - used[0] >= len(used):
        raise popart_exception(
            f"The set of pipeline stages for all Ops contains a gap: it is {used}. Number the stages consecutively."
        )
    runs = itertools.groupby(used, key=lambda stage: owners[stage].site.ipu)
    merged = {stage: number for number, (_, run) in enumerate(runs) for stage in run}
    for nodes, stage in zip(ops, stages):
        for node in nodes:
            node.site = replace(node.site, stage=merged[stage])
    return max(merged.values(), default=0) + 1


def check_pipeline(graph: Graph, forward_stages: int, settings: StepSettings) -> None:
    """Check a graph whose every node has its stage."""
    for node in graph.nodes:
        for x in node.inputs:
            if x.producer and (x.producer.site.stage or 0) > (node.site.stage or 0):
                raise popart_exception(
                    f"Tensor {x.id} is consumed in an earlier pipeline stage than it is produced: {describe(node)} "
                    f"is in stage {node.site.stage}, its producer in {x.producer.site.stage}. Data can only flow to "
                    "later stages; use builder.pipelineStage to return to an earlier IPU."
                )
    for x in graph.ir.variables():
        ipus = sorted({node.site.ipu or 0 for node in x.consumers if node.graph is graph})
        if len(ipus) > 1 and x.variable and x.variable.role == "weight":
            raise popart_exception(
                f"Can not copy variable tensor {x.id} between virtual graphs when pipelining. All pipeline stages "
                f"using this tensor should be on the same graph, but it is used on {ipus}."
            )
    stages = total_stages(forward_stages, settings)
    accumulation = settings.batching.accumulation
    name, depth = (
        ("gradient accumulation factor", accumulation) if accumulation else ("batchesPerStep", settings.batches)
    )
    if depth < stages:
        raise popart_exception(
            f"For pipelining, depth ({name}) must equal at least the number of pipeline stages ({stages}), but it is "
            f"{depth}."
        )
    if any(anchor.period for anchor in settings.anchors.values()):
        raise popart_exception("AnchorReturnType::EVERYN is not valid for pipelined models. Use All, Final or Sum.")


def check_single_restore(graph: Graph, backward_needs: Callable[[Tensor], bool]) -> None:
    """An implicit pipeline can make a tensor again for one later stage only."""
    for node in (node for node in graph.nodes if node.site.recompute):
        for y in filter(backward_needs, node.outputs):
            for site in (reader.site for reader in y.consumers if reader.site.part == "forward"):
                if site.ipu == node.site.ipu and site.stage != node.site.stage:
                    raise popart_exception(
                        f"Tensor '{y.id}' would have to be recomputed both for pipeline stage {site.stage} and for "
                        "the backward pass, but recomputation on more than 1 PipelineStage is not supported. Keep it "
                        "with builder.checkpointOutput, or use explicit pipelining."
                    )


def total_stages(forward: int, settings: StepSettings) -> int:
    """Return the number of stages or phases in both passes. The last forward one also runs its own backward pass."""
    return 2 * forward - 1 if forward and settings.optimizer else forward
