"""Giving every op its IPU, pipeline stage and execution phase, and every weight its IPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from ipusim.graph import Graph, Node
from ipusim.site import Site
from ipusim.wording import first_few
from poprep.compiler.training.editing import downstream, user_ops, walk
from poprep.compiler.training.partition import costs, split_over_ipus
from poprep.compiler.training.pipeline import assign_stages, check_pipeline, describe
from poprep.compiler.training.settings import StepSettings

Ops = Sequence[Sequence[Node]]


@dataclass(frozen=True)
class Extent:
    """How many pipeline stages and execution phases the forward pass has: 0 if it has none."""

    stages: int = 0
    phases: int = 0

    def mirrored(self, site: Site) -> Site:
        """Where the backward pass of a forward site runs: on its IPU, with stages and phases in reverse."""
        stage = None if site.stage is None else 2 * (self.stages - 1) - site.stage
        return site.changed(stage=stage, phase=None if site.phase is None else 2 * (self.phases - 1) - site.phase)


def place(graph: Graph, settings: StepSettings) -> Extent:
    """Check the user's annotations, drop those that the options turn off, and complete the rest."""
    placement = settings.placement
    if placement.pipelining and (placement.mode == "off" or placement.ipus < 2):
        raise popart_exception(
            f"Pipelining requires more than 1 IPU ({placement.ipus} for each replica here), and a virtualGraphMode "
            "other than Off."
        )
    ops = _placed_ops(graph)
    nested = [node for node in walk(graph.nodes) if node.graph is not graph]
    phases = _assign_phases(ops, settings)
    if placement.mode == "off":
        _set(walk(graph.nodes), ipu=None)
    elif placement.mode != "phases":
        _assign_ipus(graph, ops, nested, settings)
    stages = assign_stages(ops) if placement.pipelining else 0
    if not stages:
        _set(graph.nodes, stage=None)
    _set(nested, stage=None, phase=None)  # They run where their caller does.
    first = Site(ipu=None if placement.mode == "off" else 0, stage=0 if stages else None, phase=0 if phases else None)
    _follow_readers(graph, {node for nodes in ops for node in nodes}, first)
    if placement.pipelining:
        check_pipeline(graph, stages, settings)
    _place_weights(graph)
    return Extent(stages, phases)


def _placed_ops(graph: Graph) -> list[list[Node]]:
    """The user's ops, without those on constants alone that have no place: PopART folds those before it checks."""
    sources = [y for node in graph.nodes if not node.origin or node.op.effect for y in node.outputs]
    varying = downstream(graph, [*sources, *graph.ir.variables()])
    return [
        nodes
        for nodes in user_ops(graph)
        if nodes[0].site.ipu is not None or any(not varying.isdisjoint(node.outputs) for node in nodes)
    ]


def _assign_ipus(graph: Graph, ops: Ops, nested: list[Node], settings: StepSettings) -> None:
    missing = [nodes[0] for nodes in ops if nodes[0].site.ipu is None]
    if 0 < len(missing) < len(ops):
        raise popart_exception(
            "Either all Ops must have their virtual graph ids set, or none must. These have none: "
            f"{first_few(map(describe, missing))}."
        )
    if settings.placement.mode == "auto":
        for nodes, ipu in zip(ops, split_over_ipus(graph, ops, settings).tolist()):
            _set(nodes, ipu=ipu)
        _set(nested, ipu=None)
    elif missing:
        raise popart_exception(
            "SessionOptions flag virtualGraphMode is VirtualGraphMode::Manual, but no Ops have been annotated with "
            "virtual graph information. Place them with builder.virtualGraph, or use VirtualGraphMode.Auto."
        )


def _assign_phases(ops: Ops, settings: StepSettings) -> int:
    """Unmarked ops fill the phases by cost, and no op runs before its inputs are made. Return the phase count."""
    placement = settings.placement
    phases = placement.phases if placement.phases > 1 else 0
    if phases and placement.mode != "phases":
        raise popart_exception(
            f"{phases} execution phases need virtualGraphMode = VirtualGraphMode.ExecutionPhases. Set that, or set "
            "executionPhaseSettings.phases to 0."
        )
    cost = costs(ops, settings)
    greedy = ((np.cumsum(cost) - cost) * phases // (cost.sum() + 1)).astype(int).tolist()
    placed: set[Node] = set()
    for nodes, by_cost in zip(ops, greedy):
        site, phase = nodes[0].site, None
        if phases:
            producers = (x.producer for node in nodes for x in node.inputs if x.producer)
            earlier = (producer.site.phase or 0 for producer in producers if producer in placed)
            phase = max([by_cost if site.phase is None else site.phase, *earlier])
            if phase >= phases:
                raise popart_exception(
                    f"{describe(nodes[0])} is in execution phase {phase}, but executionPhaseSettings.phases is "
                    f"{phases}. Phases are numbered from 0."
                )
        turn = (phase or 0) % max(placement.phase_ipus, 1)
        _set(nodes, phase=phase, ipu=turn if site.ipu is None and placement.mode == "phases" else site.ipu)
        placed.update(nodes)
    return phases


def _follow_readers(graph: Graph, placed: set[Node], default: Site) -> None:
    """Host loads, seeds and ops on constants run where they are first needed."""
    for node in reversed(graph.schedule()):
        if node not in placed:
            site = _earliest([reader for y in node.outputs for reader in y.consumers], default)
            _set([node], ipu=site.ipu, stage=site.stage, phase=site.phase)


def _place_weights(graph: Graph) -> None:
    for tensor in graph.ir.variables():
        if tensor.variable and tensor.variable.role == "weight":
            tensor.variable = replace(tensor.variable, ipu=_earliest(tensor.consumers, Site()).ipu)


def _earliest(nodes: list[Node], default: Site) -> Site:
    first = min(nodes, key=lambda node: (node.site.stage or 0, node.site.phase or 0, node.serial), default=None)
    return first.site if first else default


def _set(nodes: Iterable[Node], **fields: Any) -> None:
    for node in nodes:
        node.site = node.site.changed(**fields)
