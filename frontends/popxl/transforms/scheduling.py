"""Transforms that change when an IPU does things, but no value."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ipusim.graph import Node
from ipusim.ops.transfer import RemoteOp, StreamOp
from popxl.context import gcg, in_sequence, io_tiles
from popxl.graph import Graph


def decompose_sum(graph: Graph) -> Graph:
    """Return `graph`: `autodiff` already adds up each gradient term by term, as the terms are made."""
    return graph


@contextmanager
def merge_exchange() -> Iterator[None]:
    """On an IPU the block's transfers share one exchange. Here they run one after another, to the same effect."""
    yield


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Put the block's transfers on the IO tiles. `verify_overlap` refuses ones that could not share an exchange."""
    graph = gcg()
    nodes: list[Node] = []
    handle = graph.register_op_created_hook(lambda op: nodes.append(op._node))
    try:
        with io_tiles(), in_sequence(False), merge_exchange():
            yield
    finally:
        graph.remove_op_created_hook(handle)
    if verify_overlap:
        _check_independent(nodes)


def _check_independent(nodes: list[Node]) -> None:
    waits_for: dict[Node | None, Node] = {}
    for node in nodes:
        earlier = next((waits_for[x.producer] for x in node.inputs if x.producer in waits_for), None)
        is_transfer = isinstance(node.op, StreamOp | RemoteOp)
        if earlier and is_transfer:
            raise RuntimeError(
                f"{node} needs the result of {earlier}, so they cannot overlap with compute as one exchange. "
                "Put them in separate blocks, or pass `verify_overlap=False`."
            )
        if earlier or is_transfer:
            waits_for[node] = earlier or node
