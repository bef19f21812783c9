"""Checks that every op makes of its tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from popxl.locating import place_of
from popxl.tensor.base import Tensor

if TYPE_CHECKING:
    from popxl.graph import Graph


def check_in_graph(graph: Graph, *args: Any, **tensors: Any) -> None:
    """Refuse anything that is not a tensor of `graph`."""
    for label, tensor in _labelled(args, tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{label} must be a popxl.Tensor, but got {type(tensor).__name__}. Wrap host data in `popxl.constant`."
            )
        if tensor not in graph:
            raise ValueError(
                f"The tensor {label} ({tensor.id}) is not in the current Graph '{graph.name}', but in "
                f"'{tensor._graph.name}'. Pass it in as an argument of `create_graph`, or with `popxl.graph_input`."
            )
        if (variable := tensor._core.variable) and variable.remote:
            raise ValueError(
                f"The tensor {label} ({tensor.id}) is a handle for the session's reads and writes. Compute with the "
                "result of `ops.remote_load`, or with the shard that `replica_sharded_variable` returns."
            )


def check_tensor_ipu_and_tile_set(*args: Tensor, **tensors: Tensor) -> None:
    """Refuse tensors that are known to be on different IPUs or tile sets."""
    if len(args) + len(tensors) < 2:
        return
    places = {label: place for label, tensor in _labelled(args, tensors) if (place := place_of(tensor._core))}
    for field, what, remedy in (("ipu", "IPUs", "ipu_copy"), ("tile_set", "tile sets", "io_tile_copy")):
        found = {label: getattr(place, field) for label, place in places.items()}
        if len(set(found.values())) > 1:
            listed = ", ".join(f"{label} on {where}" for label, where in found.items())
            raise ValueError(f"The input tensors are on different {what}: {listed}. Move them with `ops.{remedy}`.")


def _labelled(args: tuple[Any, ...], tensors: dict[str, Any]) -> list[tuple[str, Any]]:
    return [*((f"args[{index}]", tensor) for index, tensor in enumerate(args)), *tensors.items()]
