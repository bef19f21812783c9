"""A session's three copies of its weights: the host's master, the device's, and the host's staging buffer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ipusim.errors import popart_exception, popart_runtime_error
from ipusim.state import Variable
from popart._session.host_arrays import check_writable, in_place, typed
from poprep.onnx.tensors import device_dtype, narrowed
from poprep.session import SessionCore
from poprep.session.agreement import agree
from poprep.session.distribution import job_distribution, translated_errors

_TRANSFERRED = ("weight", "optimizer_state", "accumulator", "loss_scale")


class IWeightsIO:
    _weights: dict[str, np.ndarray]


class PyWeightsIO(IWeightsIO):
    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = {name: in_place(data, name, "PyWeightsIO", "output") for name, data in weights.items()}


class Weights:
    """The master is `core.host`. Its arrays are replaced, never written to, so the staging buffer may share them."""

    def __init__(self, core: SessionCore, separate_staging: bool) -> None:
        self.core = core
        self.variables = {name: v for name, v in core.program.variables.items() if v.role in _TRANSFERRED}
        self.on_device = False
        self.in_sync = True
        """No run has changed the device's copy since it was last sent or fetched."""
        self._separate_staging = separate_staging
        self._staged: dict[str, np.ndarray] = {}

    def to_device(self) -> None:
        self.core.weights_from_host(list(self.variables))
        self.on_device = self.in_sync = True

    def ensure_on_device(self) -> None:
        if not self.on_device:
            self.to_device()

    def to_staging(self) -> None:
        self.ensure_on_device()
        self._staged = {}  # Lets go of the old copy before the new one is made.
        self._staged = self.core.weights_to_host(list(self.variables))
        self.in_sync = True
        if not self._separate_staging:
            self._commit()

    def to_master(self) -> None:
        self.to_staging()
        self._commit()

    def read(self, buffers: Mapping[str, np.ndarray]) -> None:
        """Fill the buffers that are named after variables from the staging buffer, which starts as zeros."""
        for name in sorted(buffers.keys() & self.variables.keys()):
            variable = self.variables[name]
            check_writable(buffers[name], name)
            buffer = typed(buffers[name], variable.type.dtype, name)
            shape = _retrieved_shape(variable)
            if buffer.size != np.prod(shape):
                raise _wrong_shape(name, buffer, shape)
            if name in self._staged:
                buffer.reshape(shape)[...] = self._staged[name]
            else:
                buffer.reshape(shape)[...] = 0 if self._separate_staging else self._master_as_retrieved(variable)

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Copy the arrays that are named after variables to the master: all of them, or none if one does not fit."""
        names = sorted(arrays.keys() & self.variables.keys())
        self.replace({name: self._host_value(name, arrays[name]) for name in names})

    def replace(self, values: Mapping[str, np.ndarray]) -> None:
        """Make these very arrays the master."""
        self.core.host.update(values)
        if not self._separate_staging:
            for name in values:
                self._staged.pop(name, None)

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
        """Give every rank the master of rank `root`, whether or not this session spans the ranks."""
        job, host = job_distribution(), self.core.host
        if root not in job.ranks:
            raise popart_exception(f"The root rank is {root}, but the ranks that take part are {list(job.ranks)}.")
        types = {f"variable '{name}'": f"{host[name].dtype}{list(host[name].shape)}" for name in sorted(self.variables)}
        agree(job, f"broadcastWeights({root})", types, "Every instance must build the same model.")
        with translated_errors():
            for name in sorted(self.variables):
                own = host[name][None][: int(job.layout.rank == root)]
                host[name] = job.collect(own, np.array([root]), f"broadcasting '{name}'")[0, ...]

    def _host_value(self, name: str, array: np.ndarray) -> np.ndarray:
        variable = self.variables[name]
        array = narrowed(typed(array, variable.type.dtype, name), name)
        if array.squeeze().shape == tuple(length for length in variable.host_shape if length != 1):
            return array.reshape(variable.host_shape).copy()
        if array.shape == _retrieved_shape(variable):
            return _one_per_group(variable, array)
        raise _wrong_shape(name, array, variable.host_shape)

    def _commit(self) -> None:
        self.core.host.update({name: _one_per_group(self.variables[name], x) for name, x in self._staged.items()})

    def _master_as_retrieved(self, variable: Variable) -> np.ndarray:
        value, grouping = self.core.host[variable.name], variable.grouping
        return value[grouping.group_of] if variable.all_replicas and grouping.count > 1 else value


def _retrieved_shape(variable: Variable) -> tuple[int, ...]:
    replicas = variable.grouping.replicas
    return (replicas, *variable.whole_shape) if variable.all_replicas and replicas > 1 else variable.host_shape


def _one_per_group(variable: Variable, retrieved: np.ndarray) -> np.ndarray:
    if retrieved.shape == variable.host_shape:
        return retrieved
    return retrieved[variable.grouping.members[:, 0]].reshape(variable.host_shape)


def _wrong_shape(name: str, array: np.ndarray, shape: tuple[int, ...]) -> popart_exception:
    return popart_exception(
        f"The array for the weight '{name}' has shape {list(array.shape)}, but the weight needs {list(shape)}."
    )
