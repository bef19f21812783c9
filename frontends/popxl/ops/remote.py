"""Transfers to and from streaming memory."""

from __future__ import annotations

import operator
from typing import Literal, get_args

from ipusim.ops.transfer import RemoteLoad, RemoteStore
from popxl import dtypes
from popxl.building import apply, apply_in_place
from popxl.checks import check_in_graph
from popxl.context import gcg, gir
from popxl.graph import Graph
from popxl.remote_buffer import RemoteBuffer
from popxl.tensor import Tensor, constant

CodeDestination = Literal["executable", "compute_buffer", "io_buffer"]


def remote_load(remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None) -> Tensor:
    """Copy the entry at `offset` to a new tensor."""
    entry = _entry(remote_buffer, offset)
    return apply(RemoteLoad(remote_buffer.remote_buffer_id, remote_buffer._type), offset=entry, name=name)


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    """Copy the entry at `offset` into `t`."""
    check_in_graph(gcg(), t=t)
    remote_buffer.validate_tensor_matches_buffer(t)
    entry = _entry(remote_buffer, offset)._core
    return apply_in_place(lambda _: RemoteLoad(remote_buffer.remote_buffer_id, remote_buffer._type)(entry), t=t)


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    """Copy `t` to the entry at `offset`."""
    check_in_graph(gcg(), t=t)
    remote_buffer.validate_tensor_matches_buffer(t)
    entry = _entry(remote_buffer, offset)._core
    apply(lambda x: RemoteStore(remote_buffer.remote_buffer_id).apply(entry, x), t=t)


def remote_code_load(graph: Graph, destination: CodeDestination) -> None:
    """On an IPU, this fetches a graph's code. Code takes no memory here, so only the arguments are checked."""
    if graph == gcg():
        raise ValueError(
            f"The remote_code_load op cannot load the code of the graph that it is in ('{graph.name}'). "
            "Load it from a graph that calls it."
        )
    if destination not in get_args(CodeDestination):
        raise ValueError(f"The destination must be one of {get_args(CodeDestination)}, but got {destination!r}.")


def _entry(buffer: RemoteBuffer, offset: int | Tensor) -> Tensor:
    """The offset as a tensor. It may be on any tiles, unlike an op's other inputs."""
    if buffer._ir != gir():
        raise ValueError(f"{buffer!r} belongs to another Ir. Create the buffer inside this Ir's main graph.")
    if isinstance(offset, Tensor):
        check_in_graph(gcg(), offset=offset)
        return offset
    if operator.index(offset) < 0:
        raise ValueError(f"The offset is {offset}, but entries are numbered from 0.")
    return constant(offset, dtypes.uint32, "offset")
