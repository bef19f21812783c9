"""The host's arrays for streams: (host transfers, replicas, *shape), without a leading axis of length 1."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np

from ipusim.arrays import is_torch_tensor
from ipusim.errors import popart_exception
from ipusim.ops.transfer import HostLoad
from ipusim.program import Program
from ipusim.types import is_float
from poprep.session.capacity import check_fits
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import HostScalarTensor
from popxl.utils import core_view, downcast_np_dtypes, to_numpy

h2dStreamBufferMaps = Mapping[HostToDeviceStream, HostScalarTensor]
d2hStreamBufferMaps = Mapping[DeviceToHostStream, np.ndarray]
StreamBufferMaps = h2dStreamBufferMaps | d2hStreamBufferMaps


class Transfers:
    """Checks the user's arrays, and views them with both leading axes, by stream name."""

    def __init__(self, program: Program, transfers: int, replicas: int) -> None:
        self._leading = transfers, replicas
        streams = program.streams.values()
        self.inputs = [HostToDeviceStream(stream) for stream in streams if stream.direction == "in"]
        self.outputs = [DeviceToHostStream(stream) for stream in streams if stream.direction == "out"]
        ops = (instruction.op for entry in program.entries.values() for instruction in entry.region.walk())
        loaded = {op.stream for op in ops if isinstance(op, HostLoad)}
        self.loaded = [stream for stream in self.inputs if stream.tensor_id in loaded]

    def full_shape(self, shape: Collection[int]) -> tuple[int, ...]:
        return (*(length for length in self._leading if length > 1), *shape)

    def new_outputs(self) -> dict[DeviceToHostStream, np.ndarray]:
        for stream in self.outputs:
            check_fits(f"Output '{stream.tensor_id}'", stream._core.type, math.prod(self._leading))
        return {stream: np.zeros(self.full_shape(stream.shape), stream.dtype.as_numpy()) for stream in self.outputs}

    def view_inputs(self, inputs: h2dStreamBufferMaps, downcast: bool) -> dict[str, np.ndarray]:
        _check_streams("input", inputs, self.inputs, self.loaded)
        return {s.tensor_id: self._view(s, _as_array(s, data, downcast)) for s, data in inputs.items()}

    def view_outputs(self, outputs: d2hStreamBufferMaps) -> dict[str, np.ndarray]:
        _check_streams("output", outputs, self.outputs, self.outputs)
        for stream, array in outputs.items():
            if not (isinstance(array, np.ndarray) and array.flags.writeable):
                raise TypeError(f"The output for {stream} must be a writeable NumPy array: see `create_host_outputs`.")
        return {stream.tensor_id: self._view(stream, array) for stream, array in outputs.items()}

    def _view(self, stream: Stream, array: np.ndarray) -> np.ndarray:
        if array.dtype != stream.dtype.as_numpy():
            raise popart_exception(
                f"Type discrepancy for tensor {stream.tensor_id}: the stream carries {stream.dtype.name}, but the "
                f"array is {array.dtype}. Cast it on the host."
            )
        transfers, replicas = self._leading
        expected, given = self.full_shape(stream.shape), array.shape
        is_one_each = isinstance(stream, HostToDeviceStream) and array.ndim and array.shape == self.full_shape(())
        if is_one_each and (array == array.flat[0]).all():  # Upstream reads such an array round and round.
            array = np.resize(array, expected)
        if any(a != b for a, b in zip_longest(array.shape, expected, fillvalue=1)):  # Trailing 1s are free.
            raise ValueError(
                f"The array for {stream} has shape {given}, but needs {expected}: num_host_transfers ({transfers}), "
                f"then this instance's replicas ({replicas}), each left out if 1, then the stream's shape."
            )
        # Only axes of length 1 come or go, so this is a view whatever the strides.
        return core_view(array).reshape((transfers, replicas, *stream.shape))


def _as_array(stream: Stream, data: Any, downcast: bool) -> np.ndarray:
    wanted = stream.dtype.as_numpy()
    array = to_numpy(data, downcast=False, copy=False)
    if stream.dtype._is_float8 and array.dtype == np.uint8:
        return array.view(wanted)
    if downcast and downcast_np_dtypes.get(array.dtype) == wanted:
        return to_numpy(array)
    has_own_dtype = isinstance(data, np.ndarray | np.generic) or is_torch_tensor(data)
    kinds = "iuf" if is_float(wanted) else "iu" if stream.dtype.is_int else ""
    if not has_own_dtype and array.dtype.kind in kinds:
        return np.asarray(array.tolist(), wanted)  # Only for Python's own integers does NumPy refuse to wrap round.
    return array


def _check_streams(kind: str, given: Collection[Any], known: Collection[Stream], needed: Collection[Stream]) -> None:
    streams = set(known)
    unexpected, missing = [s for s in given if s not in streams], [s for s in needed if s not in given]
    if unexpected or missing:
        raise ValueError(
            f"Unexpected/Missing {kind}s. Unexpected: {unexpected}. Missing: {missing}. "
            f"Pass a dict with each of the Ir's {kind} streams as a key."
        )
