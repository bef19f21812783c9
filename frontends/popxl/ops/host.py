"""Transfers to and from the host."""

from __future__ import annotations

from ipusim.ops.transfer import HostLoad, HostStore
from popxl.building import apply
from popxl.checks import check_in_graph
from popxl.context import gcg, gir
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import Tensor


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """Take the stream's next slice."""
    _check_stream(h2d_stream, HostToDeviceStream)
    return apply(HostLoad(h2d_stream.tensor_id, h2d_stream._core.type), name=name)


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    """Write `t` to the stream's next slice."""
    _check_stream(d2h_stream, DeviceToHostStream)
    check_in_graph(gcg(), t=t)
    for what, expected, given in (("dtype", d2h_stream.dtype, t.dtype), ("shape", d2h_stream.shape, t.shape)):
        if given != expected:
            raise ValueError(
                f"The {what} of {d2h_stream} does not match the {what} of {t!r}. "
                "Create the stream with `popxl.d2h_stream(t.shape, t.dtype)`."
            )
    apply(HostStore(d2h_stream.tensor_id, d2h_stream._core.type).apply, t=t)


def _check_stream(stream: Stream, kind: type[Stream]) -> None:
    if not isinstance(stream, kind):
        raise TypeError(f"Expected a {kind.__name__}, but got {stream!r}.")
    if gir()._core.streams.get(stream.tensor_id) is not stream._core:
        raise ValueError(f"{stream} belongs to another Ir. Create the stream inside this Ir's main graph.")
