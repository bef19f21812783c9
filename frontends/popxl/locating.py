"""Which IPU and tiles a tensor is on: those of the op that makes it, or else of the first op that uses it."""

from __future__ import annotations

from typing import Final, Literal, NamedTuple

from ipusim.graph import Node, Tensor
from ipusim.ops.across_ipus import AcrossIpus
from ipusim.ops.control import If, subgraphs
from ipusim.ops.transfer import IpuCopy

COPIES_TILES: Final = "copies_tiles"
"""A node's note: its input is on the other tile set."""


class Place(NamedTuple):
    ipu: int
    tile_set: Literal["compute", "io"]


def place_of(tensor: Tensor) -> Place | None:
    """None if nothing has decided yet. A constant is wherever it is needed."""
    if tensor.is_constant:
        return None
    if node := tensor.producer:
        return _output_place(node, tensor.index_in(node.outputs) or 0)
    return next(
        filter(None, (_input_place(node, tensor.index_in(node.inputs) or 0) for node in tensor.consumers)), None
    )


def _output_place(node: Node, index: int) -> Place | None:
    if called := subgraphs(node.op):
        return place_of(called[0].outputs[index])
    if isinstance(node.op, AcrossIpus):
        return Place(node.op.output_ipu(index), node.site.tile_set)
    ipu = node.op.destination if isinstance(node.op, IpuCopy) else node.site.ipu
    return None if ipu is None else Place(ipu, node.site.tile_set)


def _input_place(node: Node, index: int) -> Place | None:
    position = index - isinstance(node.op, If)
    for graph in subgraphs(node.op):
        if 0 <= position < len(graph.inputs):
            return place_of(graph.inputs[position])
        position -= len(graph.inputs)
    if isinstance(node.op, AcrossIpus):
        return Place(node.op.input_ipu(index), node.site.tile_set)
    ipu = node.op.source if isinstance(node.op, IpuCopy) else node.site.ipu
    on_io = (node.site.tile_set == "io") != (COPIES_TILES in node.notes)
    return None if ipu is None else Place(ipu, "io" if on_io else "compute")
