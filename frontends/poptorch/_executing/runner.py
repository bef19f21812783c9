"""What an executor does at each call: choose or compile a program, bring its device up to date, and run it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ipusim.garbage import collector_paused
from poprep.compiler.groups import GroupRule
from poprep.compiler.optimizers.base import Optimizer
from poprep.job.agreement import exchange
from poprep.job.interrupts import interrupts_deferred
from poptorch._arguments import Arguments
from poptorch._executing import hooks, optimizers
from poptorch._executing.compiled import Compiled
from poptorch._executing.host_steps import HostSteps
from poptorch._executing.mirror import Mirror
from poptorch._executing.optimizer_state import OptimizerState
from poptorch._executing.source import TorchSource, optimizer_digest
from poptorch._executing.variants import Invocation, Variant, Variants
from poptorch._guards.reads import Place, Write
from poptorch._logging import warn_once
from poptorch._recording.generators import GeneratorDraws
from poptorch._recording.interface import Kept
from poptorch._recording.model import Recording, record
from poptorch._recording.state import FoundState
from poptorch._tensors import overlapping
from poptorch._torch_internals import without_overrides
from poptorch._weights import Weights, find_weights, variables_of
from poptorch.enums import OutputMode
from poptorch.options import Options
from poptorch.poptorch_core import Error, _as_errors


class Runner:
    """An executor's programs and their state, from its first compilation until `destroy`."""

    def __init__(
        self,
        module: torch.nn.Module,
        options: Options,
        optimizer: Any,
        sharings: Mapping[str, GroupRule],
        on_first_read: Callable[[], Any],
    ) -> None:
        self.module, self.options, self.optimizer, self.sharings = module, options, optimizer, sharings
        self.variants, self.mirror, self.state = Variants(), Mirror(on_first_read), OptimizerState()
        self.variant: Variant
        """The one that the device holds."""
        self.compilation_seconds = 0.0
        self._translator = optimizers.Translator(options.Training.automatic_loss_scaling, options._relaxed)
        self._digests: tuple[Optimizer | None, str] = None, ""
        self._host_steps = HostSteps() if optimizer is None else None
        self._changing: dict[tuple[int, str], Place] = {}
        """Where the model keeps plain tensors that are variables, because they have changed."""
        self._random: list[int] = [options.random_seed % 2**64] if options.exists("random_seed") else []
        """The random state, while no attached program has it."""
        self._follows_torch = not self._random
        self._shown: list[Write] = []
        self.names_its_buffers = bool(options._updatable_buffers)
        """The program expects that only `updatableNamedBuffers` reach the device by themselves."""
        self._unfetched: list[str] = []

    @property
    def compiled(self) -> Compiled:
        return self.variant.compiled

    def weights(self) -> Weights:
        """Return the model's present weights."""
        with without_overrides():
            return find_weights(self.module, self.optimizer, self._changing.values())

    def describe(self, arguments: Arguments, learns: bool) -> tuple[Invocation, Optimizer | None]:
        """Return what a call would be compiled for, and the optimizer's present values if it `learns`."""
        weights = self.weights()
        if not learns:
            return Invocation(arguments, weights, None), None
        optimizers.check_steps_as_its_base(self.optimizer, self.options.device_iterations)
        rules = self._translator.translate(self.optimizer, _trained(weights))
        if rules is not self._digests[0]:
            self._digests = rules, optimizer_digest(rules)
        return Invocation(arguments, weights, self._digests[1]), rules

    def select(self, arguments: Arguments, learns: bool) -> Weights:
        """Make a program current that does what `forward` would do now. Return the weights that it needs."""
        self._take_back_writes()
        call, _ = self.describe(arguments, learns)
        if not (variant := self.variants.find(call)):
            if latest := next(iter(self.variants), None):
                if self.optimizer is None:
                    arguments.check_may_recompile([variant.example for variant in self.variants])
                self._changing |= {place.key: place for place in latest.changed_tensors(call)}
            call, variant = self._compile(arguments, learns)
        self.switch_to(variant)
        return call.weights

    def record(self, arguments: Arguments, learns: bool) -> tuple[Invocation, Optimizer | None, Recording]:
        """Run `forward` without data."""
        if unknown := sorted(
            set(self.options._updatable_buffers) - dict(self.module.named_buffers("", True, False)).keys()
        ):
            raise Error(f"updatableNamedBuffers names {unknown}, but the model has no such buffers.")
        options, states = self._options_for(learns), list[bytes]()
        while True:
            call, rules = self.describe(arguments, learns)
            with _as_errors():
                variables = variables_of(call.weights, self.options._total_replicas, self.sharings)
            try:
                generators = GeneratorDraws(states)
                recording = record(self.module, call.weights, variables, arguments, options, learns, generators)
                if states or not generators.states:
                    return call, rules, recording
                states = generators.states
            except FoundState as found:
                if all(place.key in self._changing for place in found.places):
                    raise Error(
                        f"`forward` changes {found.places[0].label}, whose tensors a device cannot hold. Keep them in "
                        "buffers of a supported type."
                    ) from None
                self._changing |= {place.key: place for place in found.places}

    def switch_to(self, variant: Variant) -> None:
        """Hand the device over to this variant's program."""
        old = vars(self).get("variant")
        was_attached = bool(old and old.compiled is not variant.compiled and old.compiled.is_attached)
        if was_attached:
            self.detach()
        self.variant = variant
        if was_attached:
            self.attach()
            for idle in self.variants.idle():
                if idle.core not in (self.state.core, self.mirror.core):
                    idle.core.release_engine()

    def show_writes(self) -> None:
        """After compiling without running, leave Python's state as `forward` did, where that needs no result."""
        self._shown = [
            write for write, items in self.variant.interface.writes if not any(isinstance(x, Kept) for x in items)
        ]
        for write in self._shown:
            write.apply(write.value)

    def _take_back_writes(self) -> None:
        while self._shown:
            self._shown.pop().take_back()

    def return_to_training(self) -> None:
        """After a call without an update, make the latest program that trains current again."""
        if variant := next((x for x in self.variants if x.compiled.trains), None):
            self.switch_to(variant)

    def attach(self) -> None:
        """Take IPUs. The random numbers go on as they were."""
        self.compiled.attach()
        if self.compiled.has_seed:
            self.compiled.random_state = self._random or [self._draw_seed()]
        self.compiled.core.weights.after_loading = self._follow_loaded

    def detach(self) -> None:
        """Release the IPUs."""
        self._random = self.random_state
        self.compiled.detach()

    @property
    def random_state(self) -> list[int]:
        """It is empty until a seed has been given or needed."""
        return self.compiled.random_state if self.compiled.is_attached and self.compiled.has_seed else self._random

    @random_state.setter
    def random_state(self, state: list[int]) -> None:
        self._random, self._follows_torch = state, False
        if self.compiled.is_attached and self.compiled.has_seed:
            self.compiled.random_state = state

    def catch_up(self, weights: Weights, everything: bool = False) -> None:
        """Send what the host has changed. Only with `everything` does that include what an IPU would wait for."""
        compiled, variables = self.compiled, self.compiled.core.program.variables
        self.mirror.move_to(compiled.core)
        weights = {name: weight for name, weight in weights.items() if name in variables}
        edited = self.mirror.edited(weights)
        compiled.core.statistics.update(name for name in edited if weights[name].is_statistic)
        if self._host_steps and (everything or compiled.core.weights.sent.isdisjoint(weights)):
            self._host_steps.forget()
        self.mirror.send(weights, edited if everything else [x for x in edited if not self._waits(x, weights)])
        if compiled.trains:
            trained = _trained(weights)
            rules = self._translator.translate(self.optimizer, trained)
            if rules is self._digests[0] or optimizer_digest(rules) == compiled.facts["the optimizer"]:
                has_new_settings = compiled.use_settings(rules)
                self.state.send(self.optimizer, rules, trained, compiled.core, compiled.fresh)
                if has_new_settings and hasattr(self.optimizer, "_kept"):
                    self.state.note_steps(0)

    def run(self, arguments: Arguments, weights: Weights) -> Any:
        """Run the current program, and bring the model up to date."""
        compiled, interface = self.compiled, self.variant.interface
        if self._follows_torch and compiled.has_seed and _is_freshly_seeded():
            compiled.random_state = [self._draw_seed()]
        runs = compiled.core.runs
        try:
            result = compiled.run(interface, arguments)
        finally:
            if compiled.core.runs != runs:
                with interrupts_deferred():
                    self.mirror.write_back(weights, self._fetched(arguments, weights), interface.rebound)
                    if compiled.trains:
                        self.state.note_steps(self.options.device_iterations)
        if compiled.trains:
            self.optimizer._opt_called = True  # Schedulers would warn that no step has been taken.
            for hook in list(self.optimizer._optimizer_step_post_hooks.values()):
                hook(self.optimizer, (self.optimizer,), {})
        return result

    def fetch_all(self) -> None:
        """Do `copyWeightsToHost`."""
        weights = self.weights() if self._unfetched else {}
        if names := [name for name in self._unfetched if name in weights and name in self.compiled.changing]:
            self.mirror.write_back(weights, names)
        self._unfetched = []
        self.mirror.expose()

    def send_all(self) -> None:
        """Do `copyWeightsToDevice`."""
        weights, core = self.weights(), self.compiled.core
        if not core.engine.store.is_intact:
            self.state.forget_device()
        elif self.mirror.has_unread_steps and self.mirror.can_undo and not self.mirror.edited(weights):
            warn_once("As on an IPU, copyWeightsToDevice() undoes the steps of a model whose weights were never read.")
            core.weights_from_host(self.compiled.changing)
            self.mirror.write_back(weights, self.compiled.changing)
            self.mirror.has_unread_steps = False
            return
        self.mirror.expose()
        core.weights.sent.difference_update(weights)
        self.catch_up(self._fitting(weights), everything=True)

    def close(self) -> None:
        """Leave the model and the optimizer with all their state, and free the device."""
        self.fetch_all()
        self.state.forget_device()
        self.compiled.detach()

    @collector_paused()
    def _compile(self, arguments: Arguments, learns: bool) -> tuple[Invocation, Variant]:
        with self.compiling():
            call, rules, recording = self.record(arguments, learns)
            options = self._options_for(learns)
            source = TorchSource.of(recording, options, call.optimizer)
            same = (x.compiled for x in self.variants if x.compiled.facts == source.facts and source.is_storable)
            if not (compiled := next(same, None)):
                self.variants.note_compiling(call)
                with _as_errors():
                    compiled = Compiled(source, recording.interface, options, rules)
            source.release()
            self.check_shared_memory(call.weights, compiled, recording.written)
        return call, self.variants.add(
            Variant(call.facts, recording.guards, arguments.without_data(), recording.interface, compiled)
        )

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Call the compile hooks around the block, and time it."""
        with hooks.compiling():
            started = time.perf_counter()
            yield
            self.compilation_seconds = time.perf_counter() - started

    def check_shared_memory(self, weights: Weights, compiled: Compiled, written: list[str]) -> None:
        """Tensors that share memory are separate variables, which only the host brings together, between calls."""
        with without_overrides():
            shared = overlapping({name: weight.tensor for name, weight in weights.items()})
        at_once = written if compiled.options.device_iterations == 1 else compiled.changing
        if names := [name for name in at_once if name in shared]:
            raise Error(
                f"'{names[0]}' shares its memory with '{shared[names[0]]}' and changes during a call, which the other "
                "would not see in time. Tie them by making them one object, as in `b.weight = a.weight`."
            )

    def _options_for(self, learns: bool) -> Options:
        """A training executor that makes no update takes the same batches, and returns the results of all of them."""
        if learns or self.optimizer is None:
            return self.options
        options = self.options.clone()
        options.deviceIterations(options.device_iterations * options.Training.gradient_accumulation)
        options.Training.gradientAccumulation(1)
        options._values["anchored_tensors"] = {}
        options._Popart.deleteIfExists("automaticLossScalingSettings.enabled")
        return options.outputMode(OutputMode.All) if options._has_default_output else options

    def _fitting(self, weights: Weights) -> Weights:
        """Leave out those that the next call will compile another program for."""
        facts = self.variant.facts
        with without_overrides():
            return {n: x for n, x in weights.items() if facts.get(f"'{n}'", ())[:2] == (x.tensor.shape, x.tensor.dtype)}

    def refresh(self, everything: bool = False) -> None:
        """Like `catch_up`, outside a call."""
        self.catch_up(self._fitting(self.weights()), everything)

    def _waits(self, name: str, weights: Weights) -> bool:
        weight, updatable = weights[name], self.options._updatable_buffers
        if not self.mirror.is_sent(name, weight.tensor):
            return False
        is_fixed = weight.kind == "Buffer" and self.optimizer is None and name not in self.compiled.changing
        if self.names_its_buffers and is_fixed:
            if not weight.is_statistic and all(weight.tensor is not self.module.get_buffer(x) for x in updatable):
                warn_once(
                    f"As on an IPU, '{name}' is not in updatableNamedBuffers, so it waits for copyWeightsToDevice()."
                )
                return True
        elif self._host_steps and self._host_steps.made_last_edit(weight.tensor):
            warn_once("As on an IPU, the steps of an optimizer on the CPU wait for copyWeightsToDevice().")
            return True
        return False

    def _fetched(self, arguments: Arguments, weights: Weights) -> list[str]:
        """Return the weights that the host gets after a run. Upstream's user guide relies on the one exception."""
        changing, rebound = self.compiled.changing, self.variant.interface.rebound
        if arguments.tensors or self.optimizer is not None or self.compiled.core.runs == 1:
            return changing
        self._unfetched = [name for name in changing if weights[name].kind == "Tensor" and name not in rebound]
        if self._unfetched:
            self.mirror.has_unread_steps = False  # Or the next read would fetch them.
            warn_once(f"As on an IPU, '{self._unfetched[0]}' changes on the host only at copyWeightsToHost().")
        return [name for name in changing if name not in self._unfetched]

    def _follow_loaded(self) -> None:
        weights = self._fitting(self.weights())
        self.mirror.write_back(weights, list(weights))
        self.mirror.can_undo = False
        if self.compiled.trains:
            self.state.note_steps(0)

    def _draw_seed(self) -> int:
        return exchange(self.compiled.core.distribution, int(torch.randint(2**62, (), device="cpu")))[0]


def _trained(weights: Weights) -> dict[str, torch.Tensor]:
    return {name: weight.tensor for name, weight in weights.items() if weight.is_trained}


def _is_freshly_seeded() -> bool:
    """Tell whether nothing has drawn a number since `torch.manual_seed`."""
    return torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state())
