"""Where a run's inputs come from and its anchors go: arrays, callbacks, or made-up values."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.errors import popart_exception, popart_runtime_error
from popart._session.host_arrays import check_writable, in_place, typed
from popart._session.ports import Port, Ports
from poprep.session import SessionCore


class IStepIO:
    """What a session's `run` takes: a PyStepIO or a PyStepIOCallback."""

    _runtime_asserts = True

    def enableRuntimeAsserts(self, enable: bool, /) -> None:
        """With False, skip the checks of names and sizes. A run then wraps round an array that is too short."""
        self._runtime_asserts = enable

    def _check(self, ports: Ports) -> None:
        """Refuse names that cannot be meant for this session. As in PopART, only a session's first run asks."""

    def _run(self, core: SessionCore, ports: Ports, entry: str) -> None:
        raise NotImplementedError


@dataclass
class _Buffer:
    """An array seen as a ring of slices, one for each transfer to or from one replica."""

    array: np.ndarray
    cursor: int = 0

    def advance(self, port: Port) -> tuple[np.ndarray, slice | np.ndarray]:
        """Return the ring, and the slices of it that one run uses."""
        array, size, needed = typed(self.array, port.type.dtype, port.name), port.type.size, port.slices
        length = array.size // size if size else needed
        if not length or length * size != array.size:
            raise port.wrong_size(array.size)
        start = self.cursor % length
        self.cursor = (start + needed) % length
        used = slice(start, start + needed) if start + needed <= length else np.arange(start, start + needed) % length
        return array.reshape(length, *port.type.shape), used


class PyStepIO(IStepIO):
    """The arrays of one run, by tensor id: `inputs` to read, and `outputs` from `initAnchorArrays` to fill.

    An input holds [batches, micro-batches, replicas, *shape] elements, in any shape. NumPy arrays and torch tensors are
    used in place, so they must be C-contiguous, and later runs see what is written to them.
    """

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        for name, data in outputs.items():
            check_writable(data, name)
        self._inputs = {name: _Buffer(in_place(data, name, "PyStepIO", "input")) for name, data in inputs.items()}
        self._outputs = {name: _Buffer(in_place(data, name, "PyStepIO", "output")) for name, data in outputs.items()}

    def _check(self, ports: Ports) -> None:
        if not self._runtime_asserts:
            return
        for name in sorted(self._inputs.keys() - ports.model_inputs):
            raise popart_exception(
                f"The tensor '{name}' has been provided as one of the inputs to the stepIO, but it is not an input "
                f"of the model. The session reads {[port.name for port in ports.inputs]}."
            )

    def _run(self, core: SessionCore, ports: Ports, entry: str) -> None:
        buffers = {port: self._buffer(port) for port in (*ports.inputs, *ports.anchors)}
        for port, buffer in buffers.items():
            if self._runtime_asserts and buffer.array.size != port.elements:
                raise port.wrong_size(buffer.array.size)
        rings = {port: buffer.advance(port) for port, buffer in buffers.items()}
        arrays = {port: ring[used].reshape(port.run_shape) for port, (ring, used) in rings.items()}
        inputs = {port.stream: ports.narrowed(port, arrays[port]) for port in ports.inputs}
        core.run(inputs, {port.stream: arrays[port] for port in ports.anchors}, entry)
        for port in ports.anchors:
            ring, used = rings[port]
            if not isinstance(used, slice):
                ring[used] = arrays[port].reshape(port.slices, *port.type.shape)

    def _buffer(self, port: Port) -> _Buffer:
        buffers = self._inputs if port.kind == "input" else self._outputs
        if port.name not in buffers:
            raise popart_exception(f"No tensor {port.name} provided in PyStepIO's {port.kind}s")
        return buffers[port.name]


class PyStepIOCallback(IStepIO):
    """Feeds a run from functions. Each is called once for each transfer and each replica, in that order.

    `input_callback(id, prefetch)` returns one micro-batch of one replica, or None to decline a prefetch.
    `output_callback(id)` returns an array to fill. The two complete callbacks take the id, and say that the session has
    finished with that array.
    """

    def __init__(
        self,
        input_callback: Callable[[str, bool], Any],
        input_complete_callback: Callable[[str], object],
        output_callback: Callable[[str], Any],
        output_complete_callback: Callable[[str], object],
    ) -> None:
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def _run(self, core: SessionCore, ports: Ports, entry: str) -> None:
        by_stream = {port.stream: port for port in (*ports.inputs, *ports.anchors)}
        fetched: dict[str, deque[np.ndarray]] = {port.stream: deque() for port in ports.inputs}
        remaining = {port.stream: port.slices for port in ports.inputs}

        def give(stream: str) -> np.ndarray:
            port, queue = by_stream[stream], fetched[stream]
            while len(queue) < port.replicas:
                self._fetch(port, queue, prefetch=False)
            rows = np.stack([queue.popleft() for _ in range(port.replicas)])
            remaining[stream] -= port.replicas
            while len(queue) < min(port.prefetch_depth * port.replicas, remaining[stream]):
                if not self._fetch(port, queue, prefetch=True):
                    break
            return ports.narrowed(port, rows)

        def take(stream: str, rows: np.ndarray) -> None:
            port = by_stream[stream]
            for row in rows:
                buffer = self._output(port.name)
                check_writable(buffer, port.name)
                self._slice(in_place(buffer, port.name, "PyStepIOCallback", "output"), port)[...] = row
                self._output_complete(port.name)

        core.run_with_callbacks(give, take, entry)

    def _fetch(self, port: Port, queue: deque[np.ndarray], prefetch: bool) -> bool:
        data = self._input(port.name, prefetch)
        if data is None:
            if prefetch:
                return False
            raise popart_runtime_error(
                f"The input callback returned None for '{port.name}'. It may do so only when `prefetch` is True."
            )
        queue.append(self._slice(in_place(data, port.name, "PyStepIOCallback", "input"), port).copy())
        self._input_complete(port.name)
        return True

    def _slice(self, array: np.ndarray, port: Port) -> np.ndarray:
        """Return the array as one transfer. Without runtime asserts, it may be longer."""
        is_long = self._runtime_asserts and array.size > port.type.size
        if is_long or array.size < port.type.size or array.dtype == object:
            raise popart_runtime_error(
                f"The {port.kind} callback must return an array of {port.type} for '{port.name}', but it returned "
                f"{array.dtype}{list(array.shape)}."
            )
        return typed(array, port.type.dtype, port.name).reshape(-1)[: port.type.size].reshape(port.type.shape)
