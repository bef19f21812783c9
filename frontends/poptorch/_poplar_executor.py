"""The wrapper that compiles a module and runs it on a simulated device."""

from __future__ import annotations

import datetime
import inspect
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from poprep.onnx.marks import Sharing
from poprep.session import SessionCore
from poptorch import optim
from poptorch._arguments import Arguments
from poptorch._blocks import module_repr
from poptorch._executing import files, grouping, hooks, optimizers
from poptorch._executing.compiled import Compiled
from poptorch._executing.files import FileName
from poptorch._executing.optimizer_state import read_state, write_state
from poptorch._logging import logger
from poptorch._options.store import require
from poptorch._weights import named_tensors
from poptorch.enums import ConnectionType, MeanReductionStrategy, OutputMode
from poptorch.options import Options
from poptorch.poptorch_core import Error, _as_errors

if TYPE_CHECKING:
    from poprep.storage.executable_file import Executable

Latency = tuple[float, float, float]


class PoplarExecutor:
    """A model on its replicas, from `trainingModel` or `inferenceModel`. Call it as you would the model.

    Attributes that it lacks are the model's. `poprep.save_checkpoint` and `poprep.report` take it once it is compiled.
    """

    _model: Any
    _original: Any

    def __init__(self, model: Any, options: Options | None, optimizer: Any = None) -> None:
        """Without an optimizer it does inference."""
        original = model._original if isinstance(model, PoplarExecutor) else model
        model = model._model if isinstance(model, PoplarExecutor) else model
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"Expected a torch.nn.Module, but got {model!r}.")
        options = Options() if options is None else options
        require(isinstance(options, Options), f"Expected poptorch.Options, but got {options!r}.")
        # A shallow copy, so that one model can be wrapped in training mode and then in eval mode.
        self._model, self._original = object.__new__(type(model)), original
        vars(self._model).update({key: x for key, x in vars(model).items() if not isinstance(x, _Destroy)})
        self._options, self._optimizer = options.clone(), optimizer
        self._executable: Compiled | None = None
        self._sharings: dict[str, Sharing] = {}
        self._linked: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()
        self._timestamps: dict[str, float] = {}
        if options.defaultOutputMode():
            self._options.outputMode(OutputMode.All if optimizer is None else OutputMode.Final)
        if optimizer is None:
            require(
                options.Training.gradient_accumulation == 1,
                "Gradient accumulation should be left to its default value (1) for inference.",
            )
        else:
            self._take_optimizer(optimizer)
            self._claim_model()
        options._freeze()
        self._options._freeze()
        grouping.note_reached(self)

    @property
    def model(self) -> torch.nn.Module:
        """The wrapped model: a shallow copy, which shares its parameters and submodules with the original."""
        grouping.note_reached(self)
        return self._model

    @property
    def options(self) -> Options:
        """The executor's own frozen copy of its options."""
        return self._options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `deviceIterations` batches, and compile first if that is still to do.

        Axis 0 of each tensor holds all their micro-batches, with the replicas varying fastest.
        """
        require(
            self._options.connection_type != ConnectionType.Never,
            "Trying to run a model on an offline device (ConnectionType.Never): use model.compile(inputs) instead of "
            "model(inputs)",
        )
        self.compile(*args, **kwargs)
        started, compiled, arguments = time.perf_counter(), self._attached(), self._arguments(args, kwargs)
        arguments.check_like(compiled.arguments)
        with _as_errors():
            compiled.transfers.catch_up()
            self._send_loaded_state()
            ready = time.perf_counter()
            try:
                result = compiled.run(arguments)
            finally:  # A run may be interrupted after an update.
                if self._optimizer is not None:
                    compiled.transfers.mark_stale(compiled.changing, self.copyWeightsToHostIfNeeded)
                    self._optimizer._opt_called = True  # Schedulers would warn that no step has been taken.
        ended = time.perf_counter()
        self._timestamps = {"input": started, "input_complete": ready, "output": ended, "output_complete": ended}
        return result

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile for arguments of these shapes and types, unless that has been done, without running."""
        if self._executable is None:
            self._compile(args, kwargs)

    def isCompiled(self) -> bool:
        """Tell whether the model has been compiled, and not destroyed since."""
        return self._executable is not None

    def compilationTime(self) -> datetime.timedelta:
        """Return how long recording and compiling took."""
        if self._executable is None:
            raise Error("Please compile the model before obtaining compilation time.")
        if not self._options._shows_progress:
            raise Error("Please set showCompilationProgressBar option to obtain compilation time.")
        return datetime.timedelta(seconds=self._compilation_seconds)

    def destroy(self) -> None:
        """Copy what training has changed to the host, and free the device. The next call compiles anew."""
        if compiled := self._executable:
            self.copyWeightsToHostIfNeeded()
            for optimizer in self._linked:
                optimizer._kept, optimizer._read_device = optimizer._state(), None
            self._linked.clear()
            compiled.device.detach()
            self._executable = None
        if isinstance(claim := vars(self._original).get("destroy"), _Destroy) and claim.executor is self:
            del self._original.destroy

    def isAttachedToDevice(self) -> bool:
        """Tell whether the executor holds its IPUs."""
        return bool(self._executable and self._executable.is_attached)

    def attachToDevice(self) -> None:
        """Take IPUs, and send them the host's weights. A call does this by itself."""
        compiled = self._compiled()
        require(not compiled.is_offline, "Trying to attach to an offline device (ConnectionType.Never)")
        if compiled.is_attached:
            raise Error("Already attached to a device")
        with _as_errors():
            compiled.attach()
            self._send_loaded_state()

    def detachFromDevice(self) -> None:
        """Copy what training has changed to the host, and release the IPUs. The optimizer's state is kept."""
        compiled = self._compiled()
        if not compiled.is_attached:
            raise Error("Device is not attached")
        self.copyWeightsToHostIfNeeded()
        with _as_errors():
            compiled.detach()

    def copyWeightsToHost(self) -> None:
        """Fill the model's parameters and buffers with the device's values."""
        compiled = self._compiled()
        if compiled.is_attached:
            with _as_errors():
                compiled.transfers.fetch({*compiled.changing, *compiled.transfers.stale})

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Call `copyWeightsToHost` if training has changed the weights since the last copy. Tell whether it had."""
        is_needed = bool(self._executable and self._executable.transfers.stale)
        if is_needed:
            self.copyWeightsToHost()
        return is_needed

    def copyWeightsToDevice(self) -> None:
        """Give the device the values that the model holds on the host."""
        compiled = self._compiled()
        if compiled.transfers.stale:
            logger.warning("copyWeightsToDevice() undoes the steps since the model's weights were last read.")
        if compiled.is_attached:
            with _as_errors():
                compiled.transfers.send()

    def copyNamedBuffersToDevice(self) -> None:
        """Send only the buffers that `Options.updatableNamedBuffers` names."""
        compiled = self._compiled()
        if not self._options._updatable_buffers:
            raise Error("No buffers marked as updatable. Name them with Options.updatableNamedBuffers.")
        wanted = {id(self._model.get_buffer(name)) for name in self._options._updatable_buffers}
        names = [name for name, x in named_tensors(self._model).items() if id(x) in wanted]
        if compiled.is_attached:
            with _as_errors():
                compiled.transfers.send(set(names) - compiled.transfers.stale)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load the model's weights, and send them to the device."""
        self.copyWeightsToHostIfNeeded()
        result = self._model.load_state_dict(state_dict, strict)
        if self._executable:
            self.copyWeightsToDevice()
            self._executable.transfers.announce(self._executable.transfers.weights)
        return result

    def setOptimizer(self, optimizer: Any) -> None:
        """Use this optimizer's values from the next call on. The device keeps its state.

        Call it after each step of a scheduler. Raise Error if a value that is compiled in has changed.
        """
        require(self._optimizer is not None, "An inferenceModel has no optimizer. Use poptorch.trainingModel.")
        self._take_optimizer(optimizer)
        if self._executable:
            with _as_errors():
                self._executable.replace_optimizer(optimizer)
            self._link(optimizer)
        self._optimizer = optimizer

    def getTensorNames(self) -> list[str]:
        """Return the names that `Options.anchorTensor` takes."""
        require(self._executable, "Model must be compiled before calling getTensorNames")
        return self._compiled().tensor_names()

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        """Return the last call's value of a tensor that `Options.anchorTensor` named."""
        anchors = self._options.anchored_tensors
        require(short_name in anchors, f"No tensor is anchored as '{short_name}'. There are {list(anchors)}.")
        if short_name not in (anchored := self._compiled().anchored):
            raise Error(f"The anchored tensor '{short_name}' has no value until the model has been called.")
        return anchored[short_name]

    @property
    def rng_state(self) -> list[int]:
        """The device's seed, and then its state of stochastic rounding. Assign it to resume the random numbers."""
        with _as_errors():
            return self._compiled().random_state or self._attached().random_state

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        require(len(state), "An rng_state starts with a seed, but this one is empty.")
        with _as_errors():
            self._compiled().random_state = [int(word) for word in state]

    def save(self, filename: FileName, export_model: bool = True, save_rng_state: bool = True) -> None:
        """Write the compiled program to a file. With `export_model`, the pickled model and optimizer go with it."""
        compiled = self._compiled()
        contents = {
            "example": compiled.example,
            "sharings": self._sharings,
            "rng_state": compiled.random_state if save_rng_state else [],
            "executor": (self._model, self._options, self._optimizer) if export_model else None,
        }
        with _as_errors():
            files.write(filename, compiled.session, contents)

    def compileAndExport(self, filename: FileName, *args: Any, export_model: bool = True, **kwargs: Any) -> None:
        """Compile for these arguments, without attaching to a device, and `save`."""
        if self._executable is None:
            self._compile(args, kwargs, attach=False)
        self.save(filename, export_model)

    def loadExecutable(self, filename: FileName) -> None:
        """Take the program from a file, and the weights from this model. Only load files that you trust.

        Raise Error if the file was compiled for another model or other options.
        """
        with _as_errors():
            self._load(*files.read(filename))

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """Return the host's clock at four points of the last call. They time the simulation, not an IPU."""
        return {key: [[moment]] for key, moment in self._timestamps.items()}

    def getLatency(self) -> Latency:
        """Return the least, greatest and mean seconds of the last call, which are all the same."""
        return self._latency("input", "output_complete")

    def getHostIpuLatency(self) -> Latency:
        """Like `getLatency`, for the part before the simulated program started."""
        return self._latency("input", "input_complete")

    def getComputeLatency(self) -> Latency:
        """Like `getLatency`, for the simulated program, which reads its inputs and writes its results itself."""
        return self._latency("input_complete", "output")

    def getIpuHostLatency(self) -> Latency:
        """Like `getLatency`, for the part after the simulated program."""
        return self._latency("output", "output_complete")

    def cycleCount(self) -> NoReturn:
        """Raise Error: no cycles are counted."""
        raise Error("poprep counts no cycles. poprep.report(executor) estimates the time of a step on IPUs.")

    def __poprep_session__(self, loading: bool = False) -> SessionCore:
        if self._executable is None:
            raise Error("The model has not been compiled. Call executor.compile(*example_inputs) first.")
        compiled = self._executable
        if loading or not compiled.is_offline:
            with _as_errors():
                self._attached().transfers.catch_up()
                self._send_loaded_state()
        if loading:
            compiled.transfers.mark_stale(compiled.transfers.weights, self.copyWeightsToHostIfNeeded)
        return compiled.core

    def __getattr__(self, attr: str, /) -> Any:
        if "_model" not in vars(self):
            raise AttributeError(attr)
        return getattr(self.model, attr)

    def __repr__(self) -> str:
        return module_repr(self._model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is not compiled."""
        return PoplarExecutor, (self._model, self._options, self._optimizer), {"_sharings": self._sharings}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    def _compile(self, args: Any, kwargs: Any, saved: Executable | None = None, attach: bool = True) -> None:
        if self._optimizer is not None:
            self._claim_model()
            if self._model.training and not self._original.training:
                logger.warning(
                    "model.eval() was called after trainingModel(model), so its submodules are compiled in eval mode. "
                    "To train with dropout and batch statistics, call model.train() before the first step."
                )
        with hooks.compiling():
            started, arguments = time.perf_counter(), self._arguments(args, kwargs)
            self._executable = Compiled(self._model, self._options, self._optimizer, self._sharings, arguments, saved)
            self._compilation_seconds = time.perf_counter() - started
        self._link(self._optimizer)
        if attach and self._options.connection_type == ConnectionType.Always:
            self.attachToDevice()

    def _load(self, saved: Executable, contents: Mapping[str, Any]) -> None:
        self.destroy()
        self._sharings = contents["sharings"] | self._sharings
        args, kwargs = contents["example"]
        self._compile(args, kwargs, saved)
        if contents["rng_state"]:
            self.rng_state = contents["rng_state"]

    def _compiled(self) -> Compiled:
        if self._executable is None:
            raise Error("Model has not been compiled or has been destroyed.")
        return self._executable

    def _attached(self) -> Compiled:
        if not self.isAttachedToDevice():
            self.attachToDevice()
        return self._compiled()

    def _arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        return Arguments(inspect.signature(self._model.forward), args, kwargs)

    def _claim_model(self) -> None:
        """Two executors that train one model would undo each other's steps."""
        claim = vars(self._original).get("destroy")
        if isinstance(claim, _Destroy) and claim.executor is not self:
            raise RuntimeError(
                "Model has already been wrapped in 'poptorch.trainingModel'. Call model.destroy() on the model to "
                "unwrap before wrapping again."
            )
        if getattr(self._original, "destroy", None) is None:
            vars(self._original)["destroy"] = _Destroy(self)

    def _take_optimizer(self, optimizer: Any) -> None:
        optimizers.base_of(optimizer)
        strategy, values = "meanAccumulationAndReplicationReductionStrategy", self._options.Training._values
        if optimizers.needs_running_mean(optimizer) and values[strategy] != MeanReductionStrategy.Running:
            if self._executable:
                raise ValueError("A float16 accum_type needs the Running mean, but the model is already compiled.")
            values[strategy] = MeanReductionStrategy.Running

    def _link(self, optimizer: Any) -> None:
        if isinstance(optimizer, optim.Optimizer):
            optimizer._read_device = partial(read_state, self._compiled().core)
            self._linked.add(optimizer)

    def _send_loaded_state(self) -> None:
        if state := getattr(self._optimizer, "_kept", None):
            self._compiled().replace_optimizer(self._optimizer)
            write_state(self._compiled().core, state)
            self._optimizer._kept = None

    def _latency(self, start: str, end: str) -> Latency:
        seconds = self._timestamps[end] - self._timestamps[start] if self._timestamps else 0.0
        return seconds, seconds, seconds


class _Destroy:
    """`model.destroy` while the model is being trained. In a copy or a pickle of the model it is None."""

    def __init__(self, executor: PoplarExecutor) -> None:
        self.executor = executor

    def __call__(self) -> None:
        self.executor.destroy()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def trainingModel(model: Any, options: Options | None = None, optimizer: Any = None) -> PoplarExecutor:
    """Wrap a model whose `forward` computes a loss. Each call of the result runs the backward pass and the update too.

    The default optimizer is SGD with a learning rate of 0.01. The model's own tensors show the trained weights
    whenever they are used. Raise RuntimeError if another executor is training the model.
    """
    if optimizer is None:  # PyTorch refuses a model without parameters, which may still have buffers to update.
        optimizer = optim.SGD([{"params": list(model.parameters())}], lr=0.01)
    return PoplarExecutor(model, options, optimizer)


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    """Wrap a model for its forward pass. Call `model.eval()` first to turn dropout off.

    It follows the weights of a trainingModel of the same model by itself.
    """
    return PoplarExecutor(model, options)


def load(filename: FileName, edit_opts_fn: Callable[[Options], Any] | None = None) -> PoplarExecutor:
    """Return the executor in a file from `save` or `compileAndExport`. It is a pickle: only load files that you trust.

    `edit_opts_fn` may change the options first, for example to choose the device.
    """
    with _as_errors():
        saved, contents = files.read(filename)
    require(
        contents["executor"],
        f"'{filename}' was saved with export_model=False. Wrap the model yourself, and call loadExecutable.",
    )
    model, options, optimizer = contents["executor"]
    options = options.clone()
    if options.connection_type == ConnectionType.Never:
        options.connectionType(ConnectionType.Always)
    if edit_opts_fn:
        edit_opts_fn(options)
    executor = PoplarExecutor(model, options, optimizer)
    executor._load(saved, contents)
    return executor
