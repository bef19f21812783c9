"""What a session does with a Program, whatever that was compiled from: preparing, running, weights, seeds, reports."""

from __future__ import annotations

import copy
import logging
from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from ipusim.errors import popart_exception, popart_runtime_error
from ipusim.program import Program
from ipusim.site import MAIN
from ipusim.state import Role
from popart._session.inspection import serialised, tensor_types
from popart._session.ports import Ports
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.enums import DeviceType, IrSerializationFormat
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.stepio import IStepIO
from popart.tensorinfo import TensorInfo
from popart.translation import check_options, prepare, session_settings
from popart.weights import IWeightsIO, Weights
from poprep.compiler.training.seeds import ROUNDING_STATE_NAME, SEED_NAME
from poprep.files.atomic import replacing
from poprep.reports.review import answer_request, usual_report
from poprep.session import SessionCore
from poprep.session.compilation import Compilation
from poprep.session.seeds import current_seed, restart_seeds, seed_words
from poprep_collectives.settings import POPART_IR_DUMP

_log = logging.getLogger("popart.session")
_STATE_WORDS_PER_WORKER = 2 * 4


class BaseSession:
    """A subclass makes `_compilation`, and calls `_start` once that has a Program."""

    _compilation: Compilation

    def __init__(
        self, flow: DataFlow, optimizer: Optimizer | None, device: DeviceInfo, options: SessionOptions | None, name: str
    ) -> None:
        if not isinstance(device, DeviceInfo):
            raise popart_exception(f"A session needs a device from DeviceManager, but deviceInfo is {device!r}.")
        self._device = device
        self._flow, self._optimizer = copy.deepcopy(flow), copy.deepcopy(optimizer)
        self._options = options = copy.deepcopy(options or SessionOptions())
        check_options(options)
        self._settings = session_settings(options, device, name)
        self._distribution = self._settings.distribution
        self._prepared = self._has_run = False

    def _start(self, inputs: Collection[str], **traits: Any) -> None:
        """A step IO may name `inputs` besides the Program's streams. `traits` are fields of `Traits`."""
        options, compilation = self._options, self._compilation
        self._core = core = compilation.start(**traits)
        answer_request(core)
        self._weights = Weights(core, separate_staging=options.enableVariablesCaching)
        self._rng_state: np.ndarray | None = None
        """As it was last set. Only its first two words drive rounding."""
        prefetch = options.enablePrefetchDatastreams and self._device.type is DeviceType.Ipu
        self._ports = Ports(core, compilation.source.step, options, inputs, prefetch)
        self._tensor_types = cache(partial(tensor_types, core.program, self._ports))
        self._synthetic = compilation.synthetic
        self._needs_weights_sent = False
        """Whether `run` refuses to send the weights by itself."""
        self._identity = object()  # The device remembers this rather than the session, which must stay collectable.
        if path := POPART_IR_DUMP.text:
            with replacing(path) as temporary:
                temporary.write_text(serialised(core.program), encoding="utf-8")

    def __poprep_session__(self, loading: bool = False) -> SessionCore:
        if loading:  # Loading the engine restarts the seeds, so it must not happen afterwards.
            self.prepareDevice(loadEngine=False)
            self._ensure_loaded("load_checkpoint")
        return self._core

    @property
    def dataFlow(self) -> DataFlow:
        """The session's own copy of its DataFlow."""
        return self._flow

    @property
    def replicationFactor(self) -> int:
        """The number of replicas that this instance feeds."""
        return self._options._local_replicas

    @property
    def accumulationFactor(self) -> int:
        """The number of micro-batches in a batch."""
        return self._options._accumulation

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Check that the program suits the device, fill the executable cache, and unless told not to, load it.

        Raise popart_exception if the device has too few IPUs, and OutOfMemoryException if the program cannot fit.
        """
        if not self._prepared:
            prepare(self._core, self._settings, self._options, self._device)
            variables = self._saved_variables() if self._options.enableVariablesCaching else None
            self._compilation.fill_cache(self._core.program, variables)
            self._prepared = True
            _log.info("Graph compiled")
        if loadEngine and self._options.compileEngine:
            self._ensure_loaded("prepareDevice")

    def loadEngineAndConnectStreams(self) -> None:
        """Put the program on the device, with its seed and hyper-parameters. Weights are sent separately."""
        if not (self._prepared and self._options.compileEngine):
            raise popart_runtime_error(
                "Trying to load an engine but no compiled engine. Call prepareDevice first, with compileEngine on."
            )
        if self._device.type is DeviceType.OfflineIpu:
            raise popart_runtime_error(
                "Trying to load an engine on an offline device, which can only compile. Call prepareDevice(False)."
            )
        if not self._device.tryAttachUntilTimeout():
            raise popart_runtime_error(f"Failed to attach to device {self._device.id}: another one holds its IPUs.")
        self._compilation.load_engine(self._core)
        self._device._loaded = self._identity
        _log.info("Engine loaded")

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        """Return zeros for each anchor, shaped [batches, micro-batches, replicas, *shape] without the leading 1s."""
        return {port.name: port.new_array() for port in self._ports.anchors}

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Do `batchesPerStep` batches: `run(stepio)`, or `run(programHandle, stepio)` for another of its programs.

        `stepio` is a PyStepIO or a PyStepIOCallback. A last argument, `debugName`, is accepted and has no effect.
        """
        if "programHandle" not in kwargs and not (args and isinstance(args[0], str)):
            args = (MAIN, *args)
        self._run(*args, **kwargs)

    def _run(self, programHandle: str, stepio: IStepIO, debugName: str = "") -> None:
        if not isinstance(stepio, IStepIO):
            raise TypeError(f"run takes a PyStepIO or a PyStepIOCallback, but was given a {type(stepio).__name__}.")
        if self._device.type is DeviceType.OfflineIpu:
            raise popart_runtime_error("Offline IPU device is not configured for execution")
        if programHandle not in self._core.program.entries:
            programs = list(self._core.program.entries)
            raise popart_exception(f"No program with handle '{programHandle}'. This session has {programs}.")
        if self._needs_weights_sent and self._core.weights.awaited:
            raise popart_runtime_error(
                "Must call weightsFromHost before run as the model has initializers and the session has been created "
                "in training mode"
            )
        self._ensure_loaded("run")
        self._weights.ensure_on_device()
        if self._synthetic is not None:
            self._core.run(self._synthetic, {}, programHandle)
            return
        if not self._has_run:
            stepio._check(self._ports)
        stepio._run(self._core, self._ports, programHandle)
        self._has_run = True

    def weightsFromHost(self) -> None:
        """Send the host's master copy of the weights and the optimizer's state to the device."""
        self._ensure_loaded("weightsFromHost")
        self._weights.to_device()

    def weightsToHost(self) -> None:
        """Fetch the device's weights for `readWeights`. The master copy, which `weightsFromHost` sends, stays."""
        self._ensure_loaded("weightsToHost")
        self._weights.to_staging()

    def readWeights(self, weightsIo: IWeightsIO, /) -> None:
        """Fill a PyWeightsIO with what `weightsToHost` last fetched. Names that are not variables are skipped."""
        self._weights.read(weightsIo._weights)

    def writeWeights(self, weightsIo: IWeightsIO, /) -> None:
        """Copy a PyWeightsIO into the master copy. The device sees it after `weightsFromHost`."""
        self._check_weights_can_change("writeWeights")
        self._weights.write(weightsIo._weights)

    def setRandomSeed(self, seedValue: int) -> None:
        """Restart the random sequence from a 64-bit seed. A session with nothing random only warns."""
        seed_words(seedValue)  # A seed out of range is refused even where it has no use.
        if SEED_NAME in self._core.host:
            self._ensure_loaded("setRandomSeedFromHost(uint64_t)")
            restart_seeds(self._core, seedValue)
        else:
            _log.warning("Trying to set the random seed, but this session has no random behaviour. Doing nothing.")

    def getRandomSeed(self) -> int:
        """Return the seed that resumes the random sequence from here, or 0 if the session has nothing random."""
        if SEED_NAME not in self._core.host:
            _log.warning("Trying to get the random seed, but this session has no random behaviour. Returning 0.")
            return 0
        self._ensure_loaded("getRandomSeedToHost(uint64_t)")
        return current_seed(self._core)

    def getRNGState(self) -> list[int]:
        """Return the state that drives stochastic rounding. It needs `enableLoadAndOffloadRNGState`."""
        size = self._ready_rng_state("get")
        if self._synthetic is not None:
            return []
        words = np.zeros(size, np.uint32) if self._rng_state is None else self._rng_state
        if ROUNDING_STATE_NAME in self._core.host:
            words[:2] = self._core.weights_to_host([ROUNDING_STATE_NAME])[ROUNDING_STATE_NAME]
        return words.tolist()

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        """Restore a state from `getRNGState` on a device of the same size."""
        size = self._ready_rng_state("set")
        if self._synthetic is not None:
            return
        if len(rngValue) != size:
            raise popart_runtime_error(
                f"Devicex::setRngStateValue received rngState of size {len(rngValue)}; was expecting size {size}. "
                "Pass a state from getRNGState on a device of the same size."
            )
        self._rng_state = np.array(rngValue, np.uint32)
        if ROUNDING_STATE_NAME in self._core.host:
            self._core.host[ROUNDING_STATE_NAME] = self._rng_state[:2].copy()
            self._core.weights_from_host([ROUNDING_STATE_NAME])

    def getInfo(self, tensorId: str, /) -> TensorInfo:
        """Return a tensor's type on one replica. Raise popart_exception for one that the session does not need."""
        type = self._tensor_types().get(tensorId)
        if type is None:
            raise popart_exception(f"No Ir::Tensor with TensorId '{tensorId}' in this session. Anchor it to keep it.")
        return TensorInfo._of(type)

    def getIr(self) -> Program:
        """Return poprep's compiled Program, which is not PopART's IR."""
        return self._core.program

    def _serializeIr(self, format: IrSerializationFormat) -> str:
        return serialised(self._core.program)

    def getCycleCount(self, id: str = "") -> NoReturn:
        """Raise popart_exception: poprep counts no cycles. `getSummaryReport` has estimated times."""
        if not self._options.instrumentWithHardwareCycleCounter:
            raise popart_runtime_error(
                "SessionOption 'instrumentWithHardwareCycleCounter' must be set to true in order to measure cycle count"
            )
        raise _poplar_only("getCycleCount", "the cycles that an IPU counted")

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        """Return the text of `poprep.report(session)`: the program's memory, traffic and estimated time."""
        self._check_has_reports()
        return str(usual_report(self._core))

    def getReport(self) -> NoReturn:
        """Raise popart_exception: there is no Poplar profile. Use `poprep.report(session)`."""
        self._check_has_reports()
        raise _poplar_only("getReport", "Poplar's profile")

    def getSerializedGraph(self) -> NoReturn:
        """Raise popart_exception: there is no Poplar graph."""
        raise _poplar_only("getSerializedGraph", "Poplar's graph")

    def _ensure_loaded(self, call: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(f"Devicex::prepare() must be called before Devicex::{call} is called.")
        if self._device._loaded is not self._identity:
            self.loadEngineAndConnectStreams()

    def _saved_variables(self) -> dict[str, np.ndarray]:
        with_state = self._options.enableLoadAndOffloadRNGState and ROUNDING_STATE_NAME in self._core.weights.sent
        return {name: x for name, x in self._core.host.items() if name != ROUNDING_STATE_NAME or with_state}

    def _host_values(self, *roles: Role) -> dict[str, np.ndarray]:
        return {name: self._core.host[name] for name, v in self._core.program.variables.items() if v.role in roles}

    def _check_has_reports(self) -> None:
        if self._compilation.deserialized:
            raise popart_runtime_error(
                "Unable to get reports when using a cached executable. Turn enableEngineCaching off, or use "
                "poprep.report(session)."
            )

    def _check_weights_can_change(self, call: str) -> None:
        if self._core.traits.constant_weights:
            raise popart_runtime_error(
                f"Cannot call {call} when constantWeights is set. Set `constantWeights` to False in the "
                "`SessionOption`s when initialising the session to enable this behaviour."
            )

    def _ready_rng_state(self, verb: str) -> int:
        """Load the engine, and return how many words the state would have on IPUs."""
        if not self._options.enableLoadAndOffloadRNGState:
            raise popart_runtime_error(
                f"Trying to {verb} the RNG state, but the session option enableLoadAndOffloadRNGState must be set to "
                "True."
            )
        self._ensure_loaded(f"{verb}RNGState")
        device, replicas = self._device, len(self._distribution.visible)
        tiles = max(device.numIpus // replicas, 1) * device.tilesPerIPU
        return replicas * tiles * device.numWorkerContexts * _STATE_WORDS_PER_WORKER


def _poplar_only(method: str, what: str) -> popart_exception:
    return popart_exception(
        f"{method} returns {what}, which poprep does not simulate. getSummaryReport gives poprep's own estimates."
    )
