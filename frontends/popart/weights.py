"""Reading and writing a session's weights through the user's arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ipusim.errors import popart_exception, popart_runtime_error
from popart._session.host_arrays import check_writable, in_place, typed
from poprep.host.arrays import host_copy
from poprep.job.agreement import agree
from poprep.job.distribution import job_distribution, translated_errors
from poprep.onnx.tensors import device_dtype, narrowed
from poprep.session import SessionCore
from poprep.session.weights import retrieved_shape

_TRANSFERRED = ("weight", "optimizer_state", "accumulator", "loss_scale")


class IWeightsIO:
    """The base of `PyWeightsIO`."""

    _weights: dict[str, np.ndarray]


class PyWeightsIO(IWeightsIO):
    """Arrays by weight name, for `readWeights` to fill or for `writeWeights` to copy. They must be C-contiguous."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = {name: in_place(data, name, "PyWeightsIO", "output") for name, data in weights.items()}


class Weights:
    """Checks the user's arrays, and keeps the staging buffer that PopART has between them and the device."""

    def __init__(self, core: SessionCore, separate_staging: bool) -> None:
        self.host = core.weights
        self.variables = {name: v for name, v in core.program.variables.items() if v.role in _TRANSFERRED}
        self.host.awaited.update(self.variables)
        self._staged: dict[str, np.ndarray] | None = {} if separate_staging else None
        """None if the host's copies serve as the buffer."""

    @property
    def in_sync(self) -> bool:
        """No run has changed the device's copy since it was last sent or fetched."""
        return self.host.stale.isdisjoint(self.variables)

    @in_sync.setter
    def in_sync(self, value: bool) -> None:
        (self.host.stale.difference_update if value else self.host.stale.update)(self.variables)

    def to_device(self) -> None:
        """Send the master copy."""
        self.host.send(self.variables)

    def ensure_on_device(self) -> None:
        """Send the master copy, unless the device already has every variable."""
        if not self.host.sent >= self.variables.keys():
            self.to_device()

    def to_staging(self) -> None:
        """Fetch the device's copy into the staging buffer."""
        self.ensure_on_device()
        if self._staged is None:
            self.host.fetch(self.variables)
        else:
            self._staged.clear()  # Lets go of the old copy before the new one is made.
            self._staged = self.host.read(self.variables)
            self.in_sync = True

    def to_master(self) -> None:
        """Fetch the device's copy into both the master copy and the staging buffer."""
        self.ensure_on_device()
        self.host.fetch(self.variables)
        if self._staged is not None:
            self._staged = {name: self.host.retrieved(name) for name in self.variables}

    def read(self, buffers: Mapping[str, np.ndarray]) -> None:
        """Fill the buffers that are named after variables from the staging buffer, which starts as zeros."""
        for name in sorted(buffers.keys() & self.variables.keys()):
            variable = self.variables[name]
            check_writable(buffers[name], name)
            buffer = typed(buffers[name], variable.type.dtype, name)
            shape = retrieved_shape(variable)
            if buffer.size != np.prod(shape):
                raise _wrong_shape(name, buffer, shape)
            buffer.reshape(shape)[...] = (
                self.host.retrieved(name) if self._staged is None else self._staged.get(name, 0)
            )

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Copy the arrays that are named after variables to the host: all of them, or none if one does not fit."""
        names = sorted(arrays.keys() & self.variables.keys())
        values = {name: self._host_value(name, arrays[name]) for name in names}
        self.host.store({name: host_copy(value) for name, value in values.items()})

    def reset(self, initializers: Mapping[str, np.ndarray]) -> None:
        """Like `write`, for another model's initializers, which must match exactly."""
        for name in sorted(initializers.keys() & self.variables.keys()):
            array, variable = initializers[name], self.variables[name]
            if (array.shape, device_dtype(array.dtype)) != (variable.host_shape, variable.type.dtype):
                raise popart_runtime_error(
                    f"Trying to reset weights using tensor with non matching tensor info. Tensor ID: {name}. It is "
                    f"{array.dtype.name}{list(array.shape)}, but the session's is "
                    f"{variable.type.with_shape(variable.host_shape)}."
                )
        self.write(initializers)

    def broadcast(self, root: int) -> None:
        """Give every rank the host's values of rank `root`, whether or not this session spans the ranks."""
        job, host = job_distribution(), self.host.values
        if root not in job.ranks:
            raise popart_exception(f"The root rank is {root}, but the ranks that take part are {list(job.ranks)}.")
        types = {f"variable '{name}'": f"{host[name].dtype}{list(host[name].shape)}" for name in sorted(self.variables)}
        agree(job, f"broadcastWeights({root})", types, "Every instance must build the same model.")
        with translated_errors():
            for name in sorted(self.variables):
                own = host[name][None][: int(job.layout.rank == root)]
                self.host.store({name: job.collect(own, np.array([root]), f"broadcasting '{name}'")[0, ...]})

    def _host_value(self, name: str, array: np.ndarray) -> np.ndarray:
        variable = self.variables[name]
        array = narrowed(typed(array, variable.type.dtype, name), name)
        if array.squeeze().shape == tuple(length for length in variable.host_shape if length != 1):
            return array.reshape(variable.host_shape)
        if array.shape == retrieved_shape(variable):
            return array[variable.grouping.members[:, 0]].reshape(variable.host_shape)
        raise _wrong_shape(name, array, variable.host_shape)


def _wrong_shape(name: str, array: np.ndarray, shape: tuple[int, ...]) -> popart_exception:
    return popart_exception(
        f"The array for the weight '{name}' has shape {list(array.shape)}, but the weight needs {list(shape)}."
    )
