"""Running an Ir."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ipusim import state
from ipusim.lowering import lower
from popart.placement import distribution_for
from poprep.session import SessionCore
from popxl.ir import Ir
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.tensor import Tensor
from popxl.utils import to_numpy


class Session:
    def __init__(self, ir: Ir, device_desc: str = "cpu") -> None:
        self.ir = ir
        ir._core.replicas = ir.replication_factor
        distribution = distribution_for(ir._options)
        host = {tensor.id: tensor.data for tensor in ir._core.variables() if tensor.data is not None}
        self._core = SessionCore(lower(ir._core), host, distribution)
        self._depth = 0
        self._host_is_stale = False

    def __enter__(self) -> Session:
        if not self._depth:
            self._core.weights_from_host()
        self._depth += 1
        return self

    def __exit__(self, type: Any, value: Any, traceback: Any, /) -> None:
        if self._depth == 1 and type is None:
            self.weights_to_host()
        self._depth -= 1

    def run(self, inputs: Mapping[HostToDeviceStream, Any] | None = None) -> dict[DeviceToHostStream, np.ndarray]:
        if not self._depth:
            raise ValueError("Must be attached to device before calling `run`. Use `with session:`.")
        streams = self._core.program.streams.values()
        given = {stream._core: to_numpy(data, copy=False) for stream, data in (inputs or {}).items()}
        if wrong := given.keys() ^ {stream for stream in streams if stream.direction == "in"}:
            raise ValueError(f"Unexpected/Missing inputs: {sorted(stream.name for stream in wrong)}.")
        outputs = {s: np.empty(self._host_shape(s), s.type.dtype) for s in streams if s.direction == "out"}
        self._core.run(self._by_transfer(given), self._by_transfer(outputs))
        self._host_is_stale = True
        return {DeviceToHostStream(stream): array for stream, array in outputs.items()}

    def weights_to_host(self) -> None:
        for name, value in self._core.weights_to_host().items():
            if not self._core.program.variables[name].all_replicas:
                self._core.host[name][...] = value
        self._host_is_stale = False

    def get_tensor_data(self, tensor: Tensor) -> np.ndarray:
        if tensor._core.data is None:
            raise TypeError(f"Tensor {tensor.id} is not of type Constant or Variable, so the host has no copy of it.")
        if self._host_is_stale and self._depth:
            self.weights_to_host()
        return tensor._core.data

    def write_variable_data(self, tensor: Tensor, data: np.ndarray) -> None:
        variable = tensor._core.variable
        if variable is None:
            raise TypeError(f"Tensor {tensor.id} is not of type Variable, so it cannot be written.")
        if variable.all_replicas and variable.grouping.size > 1:
            raise NotImplementedError(f"Cannot write '{tensor.id}', whose retrieval mode is 'all_replicas'.")
        self._core.host[tensor.id][...] = data
        if self._depth:
            self._core.weights_from_host([tensor.id])

    def _host_shape(self, stream: state.Stream) -> tuple[int, ...]:
        leading = self.ir.num_host_transfers, len(self._core.distribution.visible)
        return (*(length for length in leading if length > 1), *stream.type.shape)

    def _by_transfer(self, arrays: Mapping[state.Stream, np.ndarray]) -> dict[str, np.ndarray]:
        leading = self.ir.num_host_transfers, len(self._core.distribution.visible)
        for stream, array in arrays.items():
            if array.shape != self._host_shape(stream):
                raise ValueError(f"Stream '{stream.name}' needs shape {self._host_shape(stream)}, not {array.shape}.")
        return {stream.name: array.reshape(*leading, *stream.type.shape) for stream, array in arrays.items()}
