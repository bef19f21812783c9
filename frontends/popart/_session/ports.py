"""What one run exchanges with the host: each input and anchor, with its number of transfers and replicas."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ipusim.errors import popart_exception
from ipusim.types import Shape, TensorType
from popart._session.host_arrays import host_dtype
from popart.options import SessionOptions
from poprep.compiler.training.anchors import anchor_stream
from poprep.compiler.training.settings import StepSettings
from poprep.session import SessionCore
from poprep.session.capacity import check_fits

_log = logging.getLogger("popart.devicex")


@dataclass(frozen=True, eq=False)
class Port:
    """One input or anchor, as the host sees it."""

    kind: Literal["input", "output"]
    name: str
    stream: str
    type: TensorType
    batches: int
    micro_batches: int
    replicas: int
    prefetch_depth: int = 0
    """How many transfers an input callback is asked for ahead of their use."""

    @property
    def slices(self) -> int:
        """How many tensors of `type` one run transfers, on all visible replicas together."""
        return self.batches * self.micro_batches * self.replicas

    @property
    def elements(self) -> int:
        """How many elements one run transfers."""
        return math.prod(self.run_shape)

    @property
    def run_shape(self) -> Shape:
        """The shape that the engine takes: [transfers, replicas, *shape]."""
        return (self.batches * self.micro_batches, self.replicas, *self.type.shape)

    def new_array(self) -> np.ndarray:
        """Return zeros in the shape of `initAnchorArrays`, which has no leading axes of length 1."""
        check_fits(f"The anchor '{self.name}'", self.type, self.slices)
        leading = [length for length in (self.batches, self.micro_batches, self.replicas) if length > 1]
        return np.zeros((*leading, *self.type.shape), host_dtype(self.type.dtype))

    def wrong_size(self, size: int) -> popart_exception:
        """Return the error for an array of `size` elements."""
        return popart_exception(
            f"Unexpected number of {self.kind} elements for Tensor {self.name}. Expected {self.elements}, but "
            f"received {size}: one run takes {self.batches} batches x {self.micro_batches} micro-batches x "
            f"{self.replicas} replicas of shape {list(self.type.shape)}."
        )


class Ports:
    """A session's inputs and anchors."""

    def __init__(
        self,
        core: SessionCore,
        step: StepSettings,
        options: SessionOptions,
        model_inputs: Collection[str],
        prefetch: bool,
    ) -> None:
        self.model_inputs = set(model_inputs)
        """The names that a caller may feed: these include initializers, and inputs that nothing needs."""
        self.inputs: list[Port] = []
        self.anchors: list[Port] = []
        self._warned: set[str] = set()
        streams, replicas = core.program.streams, len(core.distribution.visible)
        batches, micro_batches = step.batches, options._accumulation
        for name, stream in streams.items():
            if stream.direction == "in":
                depth = options.bufferingDepthMap.get(name, options.defaultBufferingDepth) if prefetch else 0
                rows = 1 if stream.broadcast else replicas
                self.model_inputs.add(name)
                self.inputs.append(Port("input", name, name, stream.type, batches, micro_batches, rows, depth))
        for name in step.anchors:
            stream = streams[anchor_stream(name)]
            self.anchors.append(Port("output", name, stream.name, stream.type, *step.transfers(name), replicas))

    def narrowed(self, port: Port, array: np.ndarray) -> np.ndarray:
        """Convert 64-bit integers to the port's type, with one warning for each input. All must fit."""
        if array.dtype == (dtype := port.type.dtype):
            return array
        if port.name not in self._warned:
            self._warned.add(port.name)
            _log.warning(f"Copying (host) tensor {port.name} from {array.dtype} to {dtype}.")
        result = array.astype(dtype)
        if dtype.kind in "iu" and (lost := result != array).any():
            raise popart_exception(
                f"The {array.dtype} input '{port.name}' holds {array[lost][0]}, but an IPU computes it in {dtype}. To "
                f"let it wrap round, pass array.astype(np.{dtype})."
            )
        return result
