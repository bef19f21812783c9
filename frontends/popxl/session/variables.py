"""The host's copy of each variable, and keeping it in step with the device's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ipusim import state
from poprep.session import SessionCore
from popxl.ir import Ir
from popxl.tensor import Tensor, Variable
from popxl.utils import core_view, host_view, is_torch_tensor, to_numpy


class HostVariables:
    """The arrays belong to the Ir, and are always updated in place: users hold them, and some are files."""

    def __init__(self, ir: Ir, core: SessionCore) -> None:
        self._core = core
        self._arrays = dict(ir._host_arrays)
        self._stale = ir._stale
        self._by_replica: dict[str, np.ndarray] = {}
        """For variables that are read per replica but written per group, once they have been read."""

    @property
    def read_only(self) -> list[str]:
        return [name for name, array in self._arrays.items() if not array.flags.writeable]

    def mark_stale(self) -> None:
        self._stale.update(self._arrays)

    def send_all(self) -> None:
        self._core.weights_from_host()
        self._stale.clear()
        for name in self._by_replica:
            self._by_replica[name][...] = self._spread(name)

    def fetch_all(self) -> None:
        self._fetch(list(self._core.program.variables))

    def refresh(self, wanted: Collection[str]) -> None:
        """Fetch `wanted`, and with them all that this rank can read alone, as one rank may be reading by itself."""
        if self._stale.isdisjoint(wanted):
            return
        stale = [name for name in self._arrays if name in self._stale]
        alone = {name for name in stale if self._arrays[name].flags.writeable and self._core.device.is_local(name)}
        self._fetch([name for name in stale if name in wanted or name in alone])

    def get(self, name: str) -> np.ndarray:
        if not _is_read_per_replica(self._core.program.variables[name]):
            return self._arrays[name]
        if name not in self._by_replica:
            self._by_replica[name] = self._spread(name)
        return host_view(self._by_replica[name])

    def write(self, values: Mapping[Tensor, Any], send: bool) -> None:
        """Nothing is written unless every value is right."""
        arrays = {tensor.id: self._checked(tensor, data) for tensor, data in values.items()}
        for name, array in arrays.items():
            self._store(name, core_view(array).reshape(self._core.host[name].shape))
        if send:
            self._core.weights_from_host(arrays)
        self._stale.difference_update(arrays)

    def check_known(self, tensor: Variable) -> None:
        if self._arrays.get(tensor.id) is not tensor.ir._host_arrays[tensor.id]:
            raise ValueError(f"{tensor!r} is not in this session: it is another Ir's, or was made after the session.")

    def _fetch(self, names: list[str]) -> None:
        self._check_writeable(names)
        for name, value in self._core.weights_to_host(names).items():
            variable = self._core.program.variables[name]
            if _is_read_per_replica(variable):
                self._by_replica.setdefault(name, value)[...] = value
                value = value[variable.grouping.members[:, 0]].reshape(variable.host_shape)
            self._store(name, value)
        self._stale.difference_update(names)

    def _store(self, name: str, value: np.ndarray) -> None:
        self._core.host[name][...] = value
        if isinstance(array := self._arrays.get(name), np.memmap):
            array.flush()

    def _spread(self, name: str) -> np.ndarray:
        variable = self._core.program.variables[name]
        return self._core.host[name].reshape(variable.grouping.count, *variable.whole_shape)[variable.grouping.group_of]

    def _check_writeable(self, names: Collection[str]) -> None:
        if locked := [name for name in self.read_only if name in names]:
            raise ValueError(f"Cannot update the variables {locked}: their memmaps are read-only. Open them as 'r+'.")

    def _checked(self, tensor: Tensor, data: Any) -> np.ndarray:
        if not isinstance(tensor, Variable):
            raise TypeError(f"Tensor {getattr(tensor, 'id', tensor)} is not of type Variable, so it cannot be written.")
        self.check_known(tensor)
        has_own_dtype = isinstance(data, np.ndarray) or is_torch_tensor(data)
        array = to_numpy(data, None if has_own_dtype else tensor.dtype, downcast=False, copy=False)
        if array.dtype != tensor.dtype.as_numpy():
            raise TypeError(
                f"The dtype of the data, {array.dtype}, does not match that of {tensor!r}. Cast it on the host."
            )
        if array.shape != tensor.shape_on_host:
            raise ValueError(
                f"The shape of the data, {array.shape}, does not match the host shape of {tensor!r}, which is "
                f"{tensor.shape_on_host}: the whole tensor, after an axis for the groups if there are several."
            )
        if _is_read_per_replica(tensor._variable):
            raise NotImplementedError(
                f"Cannot write {tensor!r}, whose retrieval mode is 'all_replicas'. Use 'one_per_group', or groups of 1."
            )
        self._check_writeable([tensor.id])
        return array


def _is_read_per_replica(variable: state.Variable) -> bool:
    return variable.all_replicas and variable.grouping.size > 1
