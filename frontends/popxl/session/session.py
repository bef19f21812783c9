"""The session."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ipusim.ops.transfer import RemoteStore
from ipusim.program import Program
from ipusim.site import MAIN
from popart import DeviceInfo
from popart.translation import report_folder, session_settings
from poprep.reports.review import answer_request, review
from poprep.session import SessionCore
from poprep.session.compilation import Compilation
from popxl.ir import Ir
from popxl.session.devices import device_for
from popxl.session.private import PrivateSession
from popxl.session.shards import check_shards
from popxl.session.source import IrSource
from popxl.session.transfers import Transfers, d2hStreamBufferMaps, h2dStreamBufferMaps
from popxl.session.variables import HostVariables
from popxl.streams import HostToDeviceStream
from popxl.tensor import Constant, Tensor, Variable
from popxl.utils import host_view


class Session:
    """Compiles an Ir. Inside `with session:` it is attached to its device, which then holds the variables."""

    def __init__(self, ir: Ir, device_desc: str | DeviceInfo = "cpu", weights_to_host_on_exit: bool = True) -> None:
        self.ir_ = ir
        self.weights_to_host_on_exit = weights_to_host_on_exit
        self._device = device_for(ir, device_desc)
        settings = session_settings(ir._options, self._device)
        compilation = Compilation(IrSource(ir, settings), settings)
        compilation.build()
        program = compilation.program
        compilation.fill_cache(program)
        check_shards(program)
        self._core = compilation.start(ir._stale, trains=_trains(program, ir))
        answer_request(self._core)
        self._weights = self._core.weights
        self._weights.is_attached = False
        self._variables = HostVariables(ir, self._weights)
        self._transfers = Transfers(program, ir.num_host_transfers, len(settings.distribution.visible))
        self._synthetic = compilation.synthetic
        self._was_attached_stack: list[bool] = []
        # Upstream calls the session behind this one "fromIr".
        review(self._core, "fromIr", settings.is_hardware, report_folder(ir._options))

    def __poprep_session__(self, loading: bool = False) -> SessionCore:
        self._weights.is_attached = self._is_loaded  # The user may have detached the device.
        return self._core

    @property
    def ir(self) -> Ir:
        """The Ir that the session was made from."""
        return self.ir_

    @property
    def is_attached(self) -> bool:
        """Whether the device is attached, as it is inside `with session:`."""
        return self._device.isAttached

    def __enter__(self) -> Session:
        was_attached = self.is_attached
        if not (was_attached or self._device.tryAttachUntilTimeout()):
            raise RuntimeError(f"Could not attach to the device ({self._device}): another session holds its IPUs.")
        try:
            if not (was_attached and self._weights.is_attached):
                self.weights_from_host()
        except BaseException:
            if not was_attached:
                self._device.detach()
            raise
        self._was_attached_stack.append(was_attached)
        return self

    def __exit__(self, type: Any, value: Any, traceback: Any, /) -> None:
        was_attached = self._was_attached_stack.pop()
        is_outermost = not (was_attached and self._was_attached_stack)
        try:
            if is_outermost and type is None and self.weights_to_host_on_exit and not self._weights.read_only:
                self.weights_to_host()
            elif is_outermost and type is KeyboardInterrupt and self.weights_to_host_on_exit and self._is_loaded:
                self._variables.fetch_local()
        finally:
            if not was_attached:
                self._device.detach()
                self._weights.is_attached = False

    def expected_inputs(self) -> list[HostToDeviceStream]:
        """Return the streams that `run` needs data for."""
        return list(self._transfers.loaded)

    def create_host_outputs(self) -> d2hStreamBufferMaps:
        """Return an array of zeros for each output stream, in the shape that `run_with_outputs` fills."""
        return self._transfers.new_outputs()

    def run(self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True) -> d2hStreamBufferMaps:
        """Run the main graph once, and return new arrays with what it stored to each stream."""
        outputs = self.create_host_outputs()
        self.run_with_outputs(inputs, outputs, downcast_inputs)
        return outputs

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """Run the main graph once, storing into the caller's arrays."""
        self._check_attached("run")
        given, targets = self._synthetic, {}
        if given is None:
            given = self._transfers.view_inputs(inputs or {}, downcast_inputs)
            targets = self._transfers.view_outputs(outputs or {})
        if not self._weights.is_attached:  # The user attached the device, without `with session:`.
            self.weights_from_host()
        self._core.run(given, targets)

    def weights_from_host(self) -> None:
        """Send the host's copy of every variable to the device. Raises `ValueError` unless attached."""
        self._check_attached("weights_from_host")
        self._weights.send()
        self._weights.is_attached = True

    def weights_to_host(self) -> None:
        """Update the host's copy of every variable from the device. Raises `ValueError` unless attached."""
        self._check_attached("weights_to_host")
        if self._weights.is_attached:
            self._variables.fetch(list(self._weights.values))

    def get_tensor_data(self, tensor: Tensor) -> np.ndarray:
        """Return the host's copy of a variable, which later transfers update, or a copy of a constant."""
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, np.ndarray]:
        """Like `get_tensor_data`. While attached, this first fetches the variables that a run may have changed."""
        wanted = list(tensors)
        for tensor in wanted:
            if isinstance(tensor, Variable):
                self._variables.check_known(tensor)
            elif not isinstance(tensor, Constant):
                raise TypeError(
                    f"{tensor!r} is not of type Constant or Variable, so the host has no copy of it. "
                    "Send it with `ops.host_store`."
                )
        if self._is_loaded:
            self._variables.refresh({tensor.id for tensor in wanted})
        return {
            t: self._variables.get(t.id) if isinstance(t, Variable) else host_view(np.array(t._core.data))
            for t in wanted
        }

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        """Replace one variable's value, like `write_variables_data`. `data` has its dtype and `shape_on_host`."""
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Tensor, Any]) -> None:
        """Replace the host's copies and, while attached, the device's. Other variables are not touched."""
        self._variables.write(tensors, send=self._is_loaded)

    @property
    def _is_loaded(self) -> bool:
        return self.is_attached and self._weights.is_attached

    @property
    def _pb_session(self) -> PrivateSession:
        return PrivateSession(self)

    def _set_device(self, device: DeviceInfo) -> None:
        self._device = device_for(self.ir, device)
        self._weights.is_attached = False

    def _full_input_shape(self, shape: Iterable[int]) -> tuple[int, ...]:
        return self._transfers.full_shape(tuple(shape))

    def _check_attached(self, call: str) -> None:
        if not self.is_attached:
            raise ValueError(f"Must be attached to device before calling `{call}`. Use `with session:`.")


def _trains(program: Program, ir: Ir) -> bool:
    main = program.entries[MAIN]
    stores = any(isinstance(instruction.op, RemoteStore) for instruction in main.region.walk())
    return stores or not ir._host_arrays.keys().isdisjoint(main.writes)
