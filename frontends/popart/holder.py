"""A PopART session as checkpoints see it."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import onnx

from poprep.onnx.tensors import narrowed, to_array
from poprep.storage.holder import Holder

if TYPE_CHECKING:
    from popart.session import _Session


class PopartHolder(Holder):
    def __init__(self, session: _Session) -> None:
        self._session = session
        self.core = session._core
        self.trains = session._optimizer is not None
        self.constant_weights = not self.trains and session._options.constantWeights

    def constant(self, name: str) -> np.ndarray | None:
        tensor = self._initializers.get(name)
        return None if tensor is None else narrowed(to_array(tensor), name, saturate=True)

    def device_is_current(self, name: str) -> bool:
        return True  # What the host writes takes effect only at `weightsFromHost`.

    def begin_load(self) -> bool:
        self._session.prepareDevice(loadEngine=False)
        self._session._ensure_loaded("load_checkpoint")  # Now, because loading the engine restarts the seeds.
        return True

    def store(self, name: str, value: np.ndarray) -> None:
        self._session._weights.replace({name: value})

    def end_load(self, names: Collection[str]) -> None:
        session, weights = self._session, self._session._weights
        is_due = session._weights_are_due or not weights.on_device
        if is_due and (others := [name for name in weights.variables if name not in names]):
            self.core.weights_from_host(others)
        weights.on_device, session._weights_are_due = True, False

    @cached_property
    def _initializers(self) -> dict[str, onnx.TensorProto]:
        return {tensor.name: tensor for tensor in self._session._checkpoint.proto.graph.initializer}
