"""Transfers to and from the host."""

from __future__ import annotations

from ipusim.ops.transfer import HostLoad, HostStore
from popxl.building import build
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.tensor import Tensor


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    tensor = build(HostLoad(h2d_stream._core.name, h2d_stream._core.type))
    if name:
        tensor.graph.rename(tensor, name)
    return Tensor(tensor)


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    build(HostStore(d2h_stream._core.name, d2h_stream._core.type).apply, t._core)
