"""The wrapper that compiles a module and runs it on a simulated device."""

from __future__ import annotations

import datetime
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from typing_extensions import Self

from poprep.compiler.groups import GroupRule
from poprep.host import weightless
from poprep.session import SessionCore
from poprep.session.protocol import ModelState
from poptorch import optim
from poptorch._arguments import Arguments
from poptorch._blocks import module_repr
from poptorch._executing import files, grouping, optimizers
from poptorch._executing.runner import Runner
from poptorch._guards.modes import Modes
from poptorch._logging import warn_once
from poptorch._options.store import require
from poptorch._recording.loss import NoLoss
from poptorch._substitutions import _OverwriteContextManager as _OverwriteContextManager
from poptorch._substitutions import keep_loaded
from poptorch.enums import ConnectionType, MeanReductionStrategy, OutputMode
from poptorch.options import FileName, Options
from poptorch.poptorch_core import Error, _as_errors

Latency = tuple[float, float, float]

keep_loaded(__name__)


class PoplarExecutor:
    """A model on its replicas, from `trainingModel` or `inferenceModel`. Call it as you would the model.

    Attributes that it lacks are the model's. `poprep.save_checkpoint` and `poprep.report` take it once it is compiled.
    """

    _model: Any

    def __init__(self, model: Any, options: Options | None, optimizer: Any = None) -> None:
        """Without an optimizer it does inference."""
        model = model._model if isinstance(model, PoplarExecutor) else model
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"Expected a torch.nn.Module, but got {model!r}.")
        options = Options() if options is None else options
        require(isinstance(options, Options), f"Expected poptorch.Options, but got {options!r}.")
        self._model, self._options, self._optimizer = model, options.clone(), optimizer
        self._executable: Runner | None = None
        self._sharings: dict[str, GroupRule] = {}
        self._timestamps: dict[str, float] = {}
        if options.defaultOutputMode():
            self._options.outputMode(OutputMode.All if optimizer is None else OutputMode.Final)
            self._options._has_default_output = True
        if optimizer is None:
            require(
                options.Training.gradient_accumulation == 1,
                "Gradient accumulation should be left to its default value (1) for inference.",
            )
        else:
            self._take_optimizer(optimizer)
            self._claim_model()
        self._modes = Modes(model, trains=optimizer is not None)
        options._freeze()
        self._options._freeze()
        grouping.note_reached(self)

    @property
    def model(self) -> torch.nn.Module:
        """The wrapped model."""
        grouping.note_reached(self)
        return self._model

    @property
    def options(self) -> Options:
        """The executor's own frozen copy of its options."""
        return self._options

    @property
    def per_replica_params(self) -> grouping.PerReplicaParams:
        """The grouped weights by name, each with the arguments of `replicaGrouping`. Fill it in before compiling."""
        return grouping.PerReplicaParams(self)

    @per_replica_params.setter
    def per_replica_params(self, table: Mapping[str, grouping.Settings]) -> None:
        table = dict(table)
        self.per_replica_params.clear()
        self.per_replica_params.update(table)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `deviceIterations` batches. Compile first, unless an earlier program does what `forward` would do now.

        Axis 0 of each tensor holds all their micro-batches, with the replicas varying fastest. Under `torch.no_grad()`
        a training executor makes no update.
        """
        require(
            self._options.connection_type != ConnectionType.Never,
            "Trying to run a model on an offline device (ConnectionType.Never): use model.compile(inputs) instead of "
            "model(inputs)",
        )
        arguments = self._arguments(args, kwargs)
        with self._modes.applied():
            runner = self._executable or self._new_runner()
            weights = runner.select(arguments, self._learns(arguments))
        self._executable, started = runner, time.perf_counter()
        with _as_errors():
            is_attaching = not runner.compiled.is_attached
            if is_attaching:
                runner.attach()
            runner.catch_up(weights, everything=is_attaching)
            ready = time.perf_counter()
            result = runner.run(arguments, weights)
        ended = time.perf_counter()
        self._timestamps = {"input": started, "input_complete": ready, "output": ended, "output_complete": ended}
        return result

    def train(self, mode: bool = True) -> Self:
        """Put the model in training mode, or with False in eval mode, for this executor's calls too."""
        self._modes.set(mode)
        return self

    def eval(self) -> Self:
        """Put the model in eval mode. Until `train()`, a training executor's calls make no update."""
        return self.train(False)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile for arguments of these shapes and types, unless that has been done, without running."""
        self._compile(args, kwargs)
        self._attach_if_always()
        self._runner().show_writes()

    def isCompiled(self) -> bool:
        """Tell whether the model has been compiled, and not destroyed since."""
        return self._executable is not None

    def compilationTime(self) -> datetime.timedelta:
        """Return how long the last recording and compiling took."""
        if self._executable is None:
            raise Error("Please compile the model before obtaining compilation time.")
        if not self._options._shows_progress:
            raise Error("Please set showCompilationProgressBar option to obtain compilation time.")
        return datetime.timedelta(seconds=self._executable.compilation_seconds)

    def destroy(self) -> None:
        """Free the device. The model and the optimizer keep their state, and the next call compiles anew."""
        if self._executable:
            with _as_errors():
                self._executable.close()
            self._executable = self._modes.trained_with = None
        if isinstance(claim := vars(self._model).get("destroy"), _Destroy) and claim.executor is self:
            del self._model.destroy

    def isAttachedToDevice(self) -> bool:
        """Tell whether the executor holds its IPUs."""
        return bool(self._executable and self._executable.compiled.is_attached)

    def attachToDevice(self) -> None:
        """Take IPUs, and send them the host's weights. A call does this by itself."""
        runner = self._runner()
        require(
            self._options.connection_type != ConnectionType.Never,
            "Trying to attach to an offline device (ConnectionType.Never)",
        )
        if runner.compiled.is_attached:
            raise Error("Already attached to a device")
        with _as_errors():
            runner.attach()
            runner.refresh(everything=True)

    def detachFromDevice(self) -> None:
        """Release the IPUs. The weights and the optimizer's state are kept."""
        runner = self._runner()
        if not runner.compiled.is_attached:
            raise Error("Device is not attached")
        self.copyWeightsToHostIfNeeded()
        with _as_errors():
            runner.detach()

    def copyWeightsToHost(self) -> None:
        """Note that the model's weights have been read. Calls leave them up to date by themselves."""
        self._runner().fetch_all()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Call `copyWeightsToHost` if a call has changed the weights since they were last read. Tell whether it had."""
        is_needed = bool(self._executable and self._executable.mirror.has_unread_steps)
        if is_needed:
            self.copyWeightsToHost()
        return is_needed

    def copyWeightsToDevice(self) -> None:
        """Send all of the model's weights. A call sends those that have been edited by itself.

        As on an IPU, this undoes the steps of a model whose weights have not been read since they were last sent.
        """
        runner = self._runner()
        if runner.compiled.is_attached:
            with _as_errors():
                runner.send_all()

    def copyNamedBuffersToDevice(self) -> None:
        """Send the buffers that `Options.updatableNamedBuffers` names. A call does this by itself."""
        runner = self._runner()
        if not self._options._updatable_buffers:
            runner.names_its_buffers = True
            raise Error("No buffers marked as updatable. Name them with Options.updatableNamedBuffers.")
        if runner.compiled.is_attached:
            with _as_errors():
                runner.refresh()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, **kwargs: Any) -> Any:
        """Load the model's weights, and send them to the device."""
        result = self._model.load_state_dict(state_dict, strict, **kwargs)
        if self._executable:
            self._executable.mirror.expose()
            self.copyWeightsToDevice()
        return result

    def setOptimizer(self, optimizer: Any) -> None:
        """Use this optimizer from the next call on. If it has no state, it takes over the last one's.

        Changes to the present optimizer, such as a scheduler's, need no such call.
        """
        require(self._optimizer is not None, "An inferenceModel has no optimizer. Use poptorch.trainingModel.")
        self._take_optimizer(optimizer)
        self._optimizer = optimizer
        if runner := self._executable:
            runner.optimizer = optimizer
            if runner.compiled.is_attached:
                with _as_errors():
                    runner.refresh()

    def getTensorNames(self) -> list[str]:
        """Return the names that `Options.anchorTensor` takes."""
        require(self._executable, "Model must be compiled before calling getTensorNames")
        return self._runner().compiled.tensor_names()

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        """Return the last call's value of a tensor that `Options.anchorTensor` named."""
        anchors = self._options.anchored_tensors
        require(short_name in anchors, f"No tensor is anchored as '{short_name}'. There are {list(anchors)}.")
        if short_name not in (anchored := self._runner().compiled.anchored):
            raise Error(f"The anchored tensor '{short_name}' has no value until the model has been called.")
        return anchored[short_name]

    @property
    def rng_state(self) -> list[int]:
        """The device's seed, and then its state of stochastic rounding. Assign it to resume the random numbers."""
        runner = self._runner()
        with _as_errors():
            if not (runner.random_state or runner.compiled.is_attached):
                self.attachToDevice()
            return list(runner.random_state) or [0]

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        require(len(state), "An rng_state starts with a seed, but this one is empty.")
        with _as_errors():
            self._runner().random_state = [int(word) for word in state]

    def save(self, filename: FileName, export_model: bool = True, save_rng_state: bool = True) -> None:
        """Write the compiled program to a file. With `export_model`, the pickled model and optimizer go with it."""
        runner = self._runner()
        with _as_errors(), self._modes.applied():
            runner.return_to_training()
            if runner.compiled.is_weightless:
                weightless.refuse("save")
            files.write(filename, runner, export_model, save_rng_state)

    def compileAndExport(self, filename: FileName, *args: Any, export_model: bool = True, **kwargs: Any) -> None:
        """Compile for these arguments, without attaching to a device, and `save`."""
        self._compile(args, kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: FileName) -> None:
        """Take the program from a file, and the weights from this model. Only load files that you trust.

        Raise Error if the file was compiled for another model or other options.
        """
        with _as_errors():
            self._load(files.read(filename), is_own_model=False)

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

    @property
    def _user_model(self) -> torch.nn.Module:
        """optimum-graphcore's pipelines read this and `_executable_inputs`."""
        return self._model

    @property
    def _executable_inputs(self) -> SimpleNamespace | None:
        """Arguments like those that the present program was compiled for."""
        if self._executable is None:
            return None
        return SimpleNamespace(args=list(self._executable.variant.example.values.values()))

    def __poprep_session__(self, loading: bool = False) -> SessionCore:
        if (runner := self._executable) is None:
            raise Error("The model has not been compiled. Call executor.compile(*example_inputs) first.")
        with _as_errors():
            runner.return_to_training()
            can_attach = self._options.connection_type != ConnectionType.Never and not runner.compiled.is_weightless
            if not runner.compiled.is_attached and (loading or can_attach):
                self.attachToDevice()
            elif runner.compiled.is_attached:
                runner.refresh(everything=True)
        return runner.compiled.core

    def __poprep_owns__(self, core: SessionCore) -> bool:
        return self._executable is not None and self._executable.compiled.core is core

    def __poprep_against_eager__(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], **tolerances: float
    ) -> str | None:
        from poptorch._against_eager import first_mismatch

        with self._modes.applied():
            return first_mismatch(self, self._arguments(args, kwargs), **tolerances)

    def __poprep_model__(self) -> ModelState:
        from poptorch._executing.model_state import model_state  # It loads h5py, which only checkpoints need.

        return model_state(self._runner())

    def __getattr__(self, attr: str, /) -> Any:
        if "_model" not in vars(self):
            raise AttributeError(attr)
        return getattr(self.model, attr)

    def __setattr__(self, attr: str, value: Any, /) -> None:
        is_own = attr.startswith("_") or hasattr(type(self), attr) or not hasattr(self._model, attr)
        object.__setattr__(self, attr, value) if is_own else setattr(self._model, attr, value)

    def __repr__(self) -> str:
        return module_repr(self._model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is not compiled."""
        return PoplarExecutor, (self._model, self._options, self._optimizer), {"_sharings": self._sharings}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    def _learns(self, arguments: Arguments) -> bool:
        """Tell whether the present call is to update the weights."""
        if self._optimizer is None:
            return False
        if self._modes.was_told_to_evaluate or not torch.is_grad_enabled():
            warn_once("A training executor makes no update under no_grad() or after its eval(). On an IPU it would.")
            return False
        if not self._modes.was_switched_to_eval:
            return True
        if not (self._modes.trained_with and self._lacks_loss(arguments)):
            raise Error(
                "The model was switched to eval mode after trainingModel(model), so this call may be meant to validate "
                "or to train. To validate, call it under torch.no_grad(). To train, call model.train() first, or wrap "
                "the model while it is in eval mode."
            )
        # Only an IPU's way, which keeps the mode of the first call, returns this loss. A public tutorial relies on it.
        warn_once("The model has no loss in eval mode, so as on an IPU it goes on training. Use an inferenceModel.")
        self._modes.impose(self._modes.trained_with)
        return True

    def _lacks_loss(self, arguments: Arguments) -> bool:
        if self._executable and not self._modes.lacks_loss_in_eval:
            try:
                self._executable.record(arguments, learns=True)
            except NoLoss:
                self._modes.lacks_loss_in_eval = True
        return self._modes.lacks_loss_in_eval

    def _new_runner(self) -> Runner:
        if self._optimizer is not None:
            self._claim_model()
        return Runner(self._model, self._options, self._optimizer, self._sharings, self.copyWeightsToHostIfNeeded)

    def _compile(self, args: Any, kwargs: Any) -> None:
        with self._modes.applied():
            runner = self._executable or self._new_runner()
            runner.select(self._arguments(args, kwargs), self._optimizer is not None)
        self._executable = runner

    def _load(self, saved: files.Saved, is_own_model: bool) -> None:
        self.destroy()
        self._sharings = saved.sharings | self._sharings
        with self._modes.applied():
            files.restore(saved, runner := self._new_runner(), self._arguments(*saved.example), is_own_model)
        self._executable = runner
        if saved.rng_state:
            self.rng_state = saved.rng_state
        self._attach_if_always()

    def _attach_if_always(self) -> None:
        if self.isAttachedToDevice():
            with _as_errors():
                self._runner().refresh()
        elif self._options.connection_type == ConnectionType.Always and not self._runner().compiled.is_weightless:
            self.attachToDevice()

    def _runner(self) -> Runner:
        if self._executable is None:
            raise Error("Model has not been compiled or has been destroyed.")
        return self._executable

    def _arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        return Arguments(inspect.signature(self._model.forward), args, kwargs)

    def _claim_model(self) -> None:
        """As upstream, one executor at a time trains a model."""
        claim = vars(self._model).get("destroy")
        if isinstance(claim, _Destroy) and claim.executor is not self:
            raise RuntimeError(
                "Model has already been wrapped in 'poptorch.trainingModel'. Call model.destroy() on the model to "
                "unwrap before wrapping again."
            )
        if getattr(self._model, "destroy", None) is None:
            vars(self._model)["destroy"] = _Destroy(self)

    def _take_optimizer(self, optimizer: Any) -> None:
        optimizers.base_of(optimizer)
        strategy, values = "meanAccumulationAndReplicationReductionStrategy", self._options.Training._values
        if optimizers.needs_running_mean(optimizer) and values[strategy] != MeanReductionStrategy.Running:
            if self._executable:
                raise ValueError("A float16 accum_type needs the Running mean, but the model is already compiled.")
            values[strategy] = MeanReductionStrategy.Running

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

    The default optimizer is SGD with a learning rate of 0.01. Exactly its parameters learn, and the model's own
    tensors hold their values after every call. Raise RuntimeError if another executor is training the model.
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
        saved = files.read(filename)
    require(
        saved.model is not None,
        f"'{filename}' was saved with export_model=False. Wrap the model yourself, and call loadExecutable.",
    )
    assert saved.options
    options = saved.options.clone()
    if options.connection_type == ConnectionType.Never:
        options.connectionType(ConnectionType.Always)
    if edit_opts_fn:
        edit_opts_fn(options)
    executor = PoplarExecutor(saved.model, options, saved.optimizer)
    with _as_errors():
        executor._load(saved, is_own_model=True)
    return executor
