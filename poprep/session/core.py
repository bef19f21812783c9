"""One Program on its replicas."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import numpy as np

from ipusim.engine import ArrayIO, CallbackIO, Engine, HostIO
from ipusim.engine.host import merge_equal_replicas
from ipusim.engine.traps import FiniteCheck
from ipusim.errors import popart_runtime_error
from ipusim.program import Program
from ipusim.site import MAIN, WEIGHTS_TO_HOST
from ipusim.state import Variable
from poprep.host import weightless
from poprep.host.arrays import collect_dropped_sessions
from poprep.job.agreement import SEEDING_REMEDY, agree, checksum, count_run, describe, exchange, joint_runs
from poprep.job.distribution import Distribution, translated_errors
from poprep.job.interrupts import interrupts_deferred
from poprep.session.capacity import check_tensors
from poprep.session.checks import requested_checks
from poprep.session.device_variables import DeviceVariables
from poprep.session.drift import check_instances_start_alike, out_of_sync
from poprep.session.facts import program_facts
from poprep.session.protocol import Traits
from poprep.session.weights import HostWeights

Arrays = Mapping[str, np.ndarray]

# Accumulators are zero between runs, and hyper-parameters come from the session's optimizer.
_SAVED_ROLES = ("weight", "optimizer_state", "loss_scale", "seed", "rng_state")


class Watcher(Protocol):
    """Looks inside runs, by giving them an engine of its own that works on the session's state."""

    def wants(self, core: SessionCore) -> bool:
        """Tell whether to watch the run that is about to start."""

    def watching(self, core: SessionCore, entry: str) -> AbstractContextManager[Engine]: ...


watchers: list[Watcher] = []
"""The last one that wants a run gets it."""


class SessionCore:
    """Front ends check their users' arguments and call this. Every rank makes the same calls, except local reads.

    Host arrays of streams are (transfers, visible replicas, ...); an input may have 1 for the replicas.
    """

    def __init__(
        self,
        program: Program,
        host: Arrays,
        distribution: Distribution,
        options: Mapping[str, object] | None = None,
        traits: Traits | None = None,
        stale: set[str] | None = None,
    ) -> None:
        """`options` are the settings that must be the same on every rank. For `stale`, see `HostWeights`."""
        self.distribution = distribution
        self.traits = traits or Traits()
        self.checks = requested_checks()
        self.runs = 0
        self._has_run_confined = False
        self.statistics: set[str] = set()
        """The variables that each instance gathers for itself, so that instances may start with different values."""
        self._finite = FiniteCheck(program.replicas) if self.checks.finite else None
        self.device = DeviceVariables(program, distribution, self._finite)
        self.device.is_weightless |= any(map(weightless.is_placeholder, host.values()))  # An Ir outlives the block.
        collect_dropped_sessions(sum(array.nbytes for array in host.values()))
        self.weights = HostWeights(self.device, host, stale)
        if not self.device.is_weightless:
            check_tensors(program, distribution.layout, self.host)
        if distribution.layout.ranks > 1:
            facts, sources = program_facts(program, options or {})
            remedy = "Every rank must build the same model with the same options."
            agree(distribution, "session creation", facts, remedy, sources)
            agree(distribution, "session creation", self._described("constant", program.constants), SEEDING_REMEDY)

    @property
    def program(self) -> Program:
        return self.device.program

    @property
    def engine(self) -> Engine:
        return self.device.engine

    @property
    def host(self) -> dict[str, np.ndarray]:
        """Each variable's value on the host, in its host shape."""
        return self.weights.values

    @property
    def saved_variables(self) -> dict[str, Variable]:
        """The variables that a checkpoint holds."""
        return {name: v for name, v in self.program.variables.items() if v.role in _SAVED_ROLES}

    @property
    def frozen(self) -> dict[str, np.ndarray]:
        """The weights that the Program holds as constants. `device.replace_constants` changes them."""
        return {name: self.program.constants[name] for name in self.traits.frozen}

    def release_engine(self) -> None:
        """Free the device's memory. Every variable must be sent again before the next run."""
        self.weights.sent.clear()
        vars(self.device).pop("engine", None)

    def constant(self, name: str) -> np.ndarray | None:
        """Return the value of a tensor that another session of this model might have as a variable."""
        return self.program.constants[name] if name in self.program.constants else self.traits.model_value(name)

    def weights_from_host(self, names: Collection[str] | None = None) -> None:
        """Send the host's values of `names`, by default of all variables, to the device."""
        self.weights.send(names)

    def weights_to_host(self, names: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """Return new arrays with the device's values of `names`, by default of all variables. `host` is untouched."""
        return self.weights.read(list(self.program.variables if names is None else names))

    def run(self, inputs: Arrays, outputs: Arrays, entry: str = MAIN) -> None:
        """Run with the caller's arrays. An output stream that `outputs` lacks is dropped."""
        with self._running(entry, self._described("input", inputs)):
            self._run_arrays(inputs, outputs, entry)

    def _run_arrays(self, inputs: Arrays, outputs: Arrays, entry: str) -> None:
        inputs = {name: merge_equal_replicas(array) for name, array in inputs.items()}
        shared = frozenset(name for name, array in inputs.items() if array.shape[1] == 1)
        own_inputs = {name: array if name in shared else array[:, self._own] for name, array in inputs.items()}
        self._run_device(entry, ArrayIO(own_inputs, {name: x[:, self._own] for name, x in outputs.items()}), shared)
        if self.distribution.mode == "spread":
            for name in (name for name, stream in self.program.streams.items() if stream.direction == "out"):
                if name in outputs:
                    by_replica = outputs[name].swapaxes(0, 1)
                    by_replica[...] = self._gather_output(name, by_replica[self._own])

    def run_with_callbacks(
        self, give: Callable[[str], np.ndarray], take: Callable[[str, np.ndarray], None], entry: str = MAIN
    ) -> None:
        """Run with functions that give and take one transfer, as (visible replicas, ...), in program order."""
        checksums: dict[str, int] = {}
        spread = self.distribution.mode == "spread"

        def give_own(name: str) -> np.ndarray:
            rows = give(name)
            if spread:
                checksums[name] = checksum(rows, checksums.get(name, 0))
            return rows if len(rows) == 1 else rows[self._own]

        def take_all(name: str, rows: np.ndarray) -> None:
            take(name, self._gather_output(name, rows) if spread else rows)

        with self._running(entry, {}) as call:
            self._run_device(entry, CallbackIO(give_own, take_all))
            if spread:
                facts = {f"input '{name}'": f"checksum {value:016x}" for name, value in checksums.items()}
                agree(self.distribution, call, facts, SEEDING_REMEDY)

    def _run_device(self, entry: str, io: HostIO, shared_streams: frozenset[str] = frozenset()) -> None:
        if self._finite:
            self._finite.start(self.runs + 1)
        watcher = next((x for x in reversed(watchers) if x.wants(self)), None)
        with watcher.watching(self, entry) if watcher else nullcontext() as engine:
            self.device.run(entry, io, shared_streams, engine)

    def replica_values(self, name: str) -> np.ndarray:
        """Return every replica's value or shard of a variable."""
        with self.weights.lock:
            agree(self.distribution, "a read of every replica's value", {"the variable": name})
            self.device.run_transfer(WEIGHTS_TO_HOST)
            return self.device.read_some(name, np.arange(self.program.replicas))

    def describe_drift(self, ignore: Collection[str] = ()) -> str:
        """Give a line for each variable that differs within its group, except those that match `ignore`."""
        with self.weights.lock:
            self.device.run_transfer(WEIGHTS_TO_HOST)
            return out_of_sync(self.device, ignore)

    @contextmanager
    def _running(self, entry: str, facts: Mapping[str, str]) -> Iterator[str]:
        """Start a run once the ranks agree on its weights and on `facts`. Yield its name for later handshakes."""
        with self.weights.lock:
            call = f"run {joint_runs() + 1}" + (f" of '{entry}'" if entry != MAIN else "")
            written = self.weights.before_run()
            described = {f"variable '{name}'": description for name, description in written.items() if description}
            agree(self.distribution, call, described | dict(facts), SEEDING_REMEDY)
            if self.distribution.mode == "instances":
                self._check_instances(call, entry, [name for name in written if name not in self.statistics])
            with interrupts_deferred(not self.engine.store.can_undo):
                yield call
                self._finish_run()

    def _check_instances(self, call: str, entry: str, written: list[str]) -> None:
        """Compare the weights that any instance has sent. After a run on some instances alone, they may well differ."""
        self._has_run_confined |= self.distribution.is_confined
        told = exchange(self.distribution, None if self._has_run_confined else written, call).values()
        if None not in told and (names := sorted(set().union(*told))):
            check_instances_start_alike(self.device, entry, names)

    def _finish_run(self) -> None:
        self.runs += 1
        self.weights.after_run()
        count_run(self.distribution)
        if (
            self.checks.sync
            and not self.distribution.is_confined
            and (drift := self.describe_drift(self.checks.ignored))
        ):
            raise popart_runtime_error(
                f"POPREP_CHECK=sync: replicas are out of sync after run {self.runs}:{drift}\nIs an all-reduce missing? "
                "Name variables that are meant to differ in POPREP_CHECK_IGNORE."
            )

    @property
    def _own(self) -> slice:
        """This rank's replicas among the visible ones."""
        owned, first = self.distribution.layout.owned, self.distribution.visible.start
        return slice(owned.start - first, owned.stop - first)

    def _gather_output(self, name: str, own: np.ndarray) -> np.ndarray:
        with translated_errors():
            return self.distribution.collect(own, np.arange(self.program.replicas), f"gathering the output '{name}'")

    def _described(self, kind: str, arrays: Arrays) -> dict[str, str]:
        checked = sorted(arrays) if self.distribution.mode == "spread" else []
        return {f"{kind} '{name}'": describe(arrays[name]) for name in checked}
