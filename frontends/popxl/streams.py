"""Streams between the host and the device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from ipusim import state
from popxl import dtypes
from popxl.context import gmg
from popxl.tensor.spec import TensorSpec, tensor_type


class Stream:
    """A channel between the host and the device. Its shape is that of one transfer on one replica."""

    def __init__(self, stream: state.Stream | None = None, /) -> None:
        if not isinstance(stream, state.Stream):
            raise RuntimeError("A stream cannot be constructed directly. Use `popxl.h2d_stream` or `popxl.d2h_stream`.")
        self._core = stream

    @property
    def tensor_id(self) -> str:
        """A name that no other stream or tensor of the Ir has."""
        return self._core.name

    @property
    def spec(self) -> TensorSpec:
        """The shape and dtype of one transfer on one replica."""
        return TensorSpec._of(self._core.type)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one transfer on one replica."""
        return self._core.type.shape

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self.spec.dtype

    def __eq__(self, other: object, /) -> bool:
        return isinstance(other, Stream) and self._core == other._core

    def __hash__(self) -> int:
        return hash(self.tensor_id)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tensor_id} {self.dtype} {self.shape}]"

    __str__ = __repr__


class HostToDeviceStream(Stream):
    """Data for `ops.host_load`."""


class DeviceToHostStream(Stream):
    """Data from `ops.host_store`."""


def h2d_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> HostToDeviceStream:
    """Add a stream from the host. `ops.host_load` reads it, and `Session.run` takes its data."""
    return HostToDeviceStream(_add_stream(shape, dtype, name or "h2d_stream", "in"))


def d2h_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> DeviceToHostStream:
    """Add a stream to the host. `ops.host_store` writes it, and `Session.run` returns its data."""
    return DeviceToHostStream(_add_stream(shape, dtype, name or "d2h_stream", "out"))


def _add_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str, direction: Literal["in", "out"]) -> state.Stream:
    main = gmg()
    tensor = main._core.add_tensor(main._create_tensor_id(name), tensor_type(shape, dtype))
    stream = main._core.ir.streams[tensor.id] = state.Stream(tensor.id, tensor.type, direction)
    return stream
