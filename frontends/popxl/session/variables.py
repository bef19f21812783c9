"""Reading and writing variables through the user's arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ipusim.arrays import is_torch_tensor
from poprep.job.agreement import agree
from poprep.session.weights import HostWeights, is_read_per_replica
from popxl.ir import Ir
from popxl.tensor import Tensor, Variable
from popxl.utils import core_view, host_view, to_numpy


class HostVariables:
    """The host's array for each variable. They are updated in place, because users keep them and some are memmaps."""

    def __init__(self, ir: Ir, weights: HostWeights) -> None:
        self._weights = weights
        self._arrays = dict(ir._host_arrays)

    def fetch(self, names: Collection[str]) -> None:
        self._check_writeable(names)
        self._weights.fetch(names)

    def refresh(self, wanted: Collection[str]) -> None:
        """If any of `wanted` is stale, fetch it and the other stale variables, as upstream does.

        Others that need a collective are left out, because this rank may be the only one that is reading.
        """
        if self._weights.stale.isdisjoint(wanted):
            return
        stale = [name for name in self._arrays if name in self._weights.stale]
        self.fetch([name for name in stale if name in wanted or self._can_fetch_alone(name)])

    def fetch_local(self) -> None:
        """Fetch the stale variables if that needs no other rank. Part of them would be no whole set of weights."""
        stale = [name for name in self._arrays if name in self._weights.stale]
        if self._weights.device.engine.store.is_intact and all(map(self._can_fetch_alone, stale)):
            self.fetch(stale)

    def _can_fetch_alone(self, name: str) -> bool:
        return self._arrays[name].flags.writeable and self._weights.device.is_local(name)

    def get(self, name: str) -> np.ndarray:
        if is_read_per_replica(self._weights.variables[name]):
            return host_view(self._weights.retrieved(name))
        if self._weights.is_attached and self._arrays[name].flags.writeable:  # The user may write to it now.
            self._weights.stop_viewing([name])
        return self._arrays[name]

    def write(self, values: Mapping[Tensor, Any], send: bool) -> None:
        """Check every value and only then store them, so that a bad one changes nothing."""
        arrays = {tensor.id: self._checked(tensor, data) for tensor, data in values.items()}
        if send and any(isinstance(self._arrays[name], np.memmap) for name in arrays):
            agree(self._weights.device.distribution, "a write to a variable's file")  # A slower rank may be reading it.
        self._weights.store(
            {name: core_view(x).reshape(self._weights.values[name].shape) for name, x in arrays.items()}
        )
        if send:
            self._weights.send(arrays)

    def check_known(self, tensor: Variable) -> None:
        if self._arrays.get(tensor.id) is not tensor.ir._host_arrays[tensor.id]:
            raise ValueError(f"{tensor!r} is not in this session: it is another Ir's, or was made after the session.")

    def _check_writeable(self, names: Collection[str]) -> None:
        if locked := [name for name in names if not self._weights.values[name].flags.writeable]:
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
        if is_read_per_replica(tensor._variable):
            raise NotImplementedError(
                f"Cannot write {tensor!r}, whose retrieval mode is 'all_replicas'. Use 'one_per_group', or groups of 1."
            )
        self._check_writeable([tensor.id])
        return array
