"""Copies within a replica. They change no value, only where it is."""

from __future__ import annotations

import operator

from ipusim.ops.shape import Identity
from ipusim.ops.transfer import IpuCopy
from popxl.building import apply
from popxl.checks import check_in_graph
from popxl.context import gcg
from popxl.locating import COPIES_TILES, place_of
from popxl.tensor import Tensor


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """Copy `t` to another IPU. `source` is needed only if no op has produced or consumed `t` yet."""
    check_in_graph(gcg(), t=t)
    if source is None:
        if (place := place_of(t._core)) is None:
            raise ValueError(
                f"Could not infer the ipu of {t!r}, as no op has placed it. Please specify `source`. "
                "Pass `source` as an IPU's number within the replica."
            )
        source = place.ipu
    if min(source, destination) < 0:
        raise ValueError(f"IPUs are numbered from 0, but the copy is from {source} to {destination}.")
    return apply(IpuCopy(operator.index(source), operator.index(destination)), t=t, name=f"{t.name}_c{destination}")


def io_tile_copy(t: Tensor) -> Tensor:
    """Copy `t` to the IO tiles inside `popxl.io_tiles()`, and otherwise to the compute tiles."""
    copy = apply(Identity(), t=t, name=f"{t.name}_iotilecopy")
    copy._core.producer.notes[COPIES_TILES] = True
    return copy
