"""Streams between the host and the device."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ipusim import state
from ipusim.types import TensorType
from popxl import dtypes
from popxl.context import gcg


@dataclass(frozen=True)
class Stream:
    _core: state.Stream


class HostToDeviceStream(Stream):
    """Data for `ops.host_load`."""


class DeviceToHostStream(Stream):
    """Data from `ops.host_store`."""


def h2d_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> HostToDeviceStream:
    return HostToDeviceStream(_add_stream(shape, dtype, name or "h2d_stream", "in"))


def d2h_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> DeviceToHostStream:
    return DeviceToHostStream(_add_stream(shape, dtype, name or "d2h_stream", "out"))


def _add_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str, direction: Literal["in", "out"]) -> state.Stream:
    ir = gcg().ir._core
    tensor = ir.main.add_tensor(name, TensorType(shape, dtype.as_numpy()))
    ir.streams[tensor.id] = state.Stream(tensor.id, tensor.type, direction)
    return ir.streams[tensor.id]
