"""Which IPU and tiles a tensor is on: those of the op that makes it, or else of the first op that uses it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final, Literal, NamedTuple

from ipusim.graph import Node, Tensor
from ipusim.ops.across_ipus import AcrossIpus
from ipusim.ops.control import If, subgraphs
from ipusim.ops.transfer import IpuCopy

COPIES_TILES: Final = "copies_tiles"
"""A node's note: its input is on the other tile set."""


class Place(NamedTuple):
    """An IPU of a replica, and a set of its tiles."""

    ipu: int
    tile_set: Literal["compute", "io"]


def place_of(tensor: Tensor) -> Place | None:
    """Return the tensor's place, or None for a constant and for a tensor that no op has placed yet."""
    # A search without recursion, as this runs before anything has limited how deeply graphs nest.
    searches, seen = [_clues(tensor)], {tensor}
    while searches:
        clue = next(searches[-1], None)
        if isinstance(clue, Place):
            return clue
        if clue is None:
            searches.pop()
        elif clue not in seen:
            seen.add(clue)
            searches.append(_clues(clue))
    return None


def _clues(tensor: Tensor) -> Iterator[Place | Tensor]:
    """Places for `tensor`, or subgraphs' tensors that share its place, best first."""
    if tensor.is_constant:
        return iter(())
    if node := tensor.producer:
        return filter(None, [_output_place(node, tensor)])
    return filter(None, (_input_place(node, tensor) for node in tensor.consumers))


def _output_place(node: Node, tensor: Tensor) -> Place | Tensor | None:
    index = tensor.index_in(node.outputs) or 0
    if called := subgraphs(node.op):
        return called[0].outputs[index]
    if isinstance(node.op, AcrossIpus):
        return Place(node.op.output_ipu(index), node.site.tile_set)
    ipu = node.op.destination if isinstance(node.op, IpuCopy) else node.site.ipu
    return None if ipu is None else Place(ipu, node.site.tile_set)


def _input_place(node: Node, tensor: Tensor) -> Place | Tensor | None:
    index = tensor.index_in(node.inputs) or 0
    position = index - isinstance(node.op, If)
    for graph in subgraphs(node.op):
        if 0 <= position < len(graph.inputs):
            return graph.inputs[position]
        position -= len(graph.inputs)
    if isinstance(node.op, AcrossIpus):
        return Place(node.op.input_ipu(index), node.site.tile_set)
    ipu = node.op.source if isinstance(node.op, IpuCopy) else node.site.ipu
    on_io = (node.site.tile_set == "io") != (COPIES_TILES in node.notes)
    return None if ipu is None else Place(ipu, "io" if on_io else "compute")
