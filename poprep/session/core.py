"""One Program on its replicas."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import numpy as np

from ipusim.engine import ArrayIO, CallbackIO, Engine, HostIO
from ipusim.engine.host import merge_equal_replicas
from ipusim.engine.traps import require_finite
from ipusim.errors import popart_runtime_error
from ipusim.program import Program
from ipusim.site import MAIN, WEIGHTS_FROM_HOST, WEIGHTS_TO_HOST
from poprep.session.agreement import SEEDING_REMEDY, agree, checksum, count_run, describe, joint_runs, sample
from poprep.session.capacity import check_capacity
from poprep.session.checks import requested_checks
from poprep.session.device_variables import DeviceVariables
from poprep.session.distribution import Distribution, translated_errors
from poprep.session.drift import out_of_sync
from poprep.session.facts import program_facts

Arrays = Mapping[str, np.ndarray]


class SessionCore:
    """Front ends check their users' arguments and call this. Every rank makes the same calls, except local reads.

    Host arrays of streams are (transfers, visible replicas, ...); an input may have 1 for the replicas.
    """

    def __init__(
        self, program: Program, host: Arrays, distribution: Distribution, options: Mapping[str, object] | None = None
    ) -> None:
        """`options` are the settings that must be the same on every rank."""
        self.program = program
        self.distribution = distribution
        self.host = dict(host)
        """Each variable's value on the host, in its host shape. `weights_from_host` sends it."""
        self.sent: set[str] = set()
        """The variables that the device has been given."""
        self.restored: dict[str, np.ndarray] = {}
        """Each replica's value, for variables that a checkpoint gave different ones. It is kept until the next run."""
        self.runs = 0
        if distribution.layout.ranks > 1:
            facts, sources = program_facts(program, options or {})
            remedy = "Every rank must build the same model with the same options."
            agree(distribution, "session creation", facts, remedy, sources)
            self._agree_on_data("session creation", "constant", program.constants)
        check_capacity(program, distribution.layout)
        self.checks = requested_checks()
        observer = require_finite if self.checks.finite else None
        self.engine = Engine(program, distribution.layout, distribution.transport, observer)
        self.device = DeviceVariables(self.engine, distribution)

    def weights_from_host(self, names: Collection[str] | None = None) -> None:
        """Send the host's values of `names`, by default of all variables, to the device."""
        values = self.host if names is None else {name: self.host[name] for name in names}
        self._agree_on_data("a transfer of weights from the host", "variable", values)
        if names is not None:  # What the device holds of the others must survive the reload below.
            self.run_transfer_entry(WEIGHTS_TO_HOST)
        for name, value in values.items():
            if (rows := self.restored_replicas(name)) is None:
                self.device.write(name, value)
            else:
                self.device.write_replicas(name, rows)
        self.sent.update(values)
        self.run_transfer_entry(WEIGHTS_FROM_HOST)

    def restored_replicas(self, name: str) -> np.ndarray | None:
        """Each replica's value from a checkpoint, unless the host's value has been changed since."""
        rows = self.restored.get(name)
        if rows is None:
            return None
        firsts = rows[self.program.variables[name].grouping.members[:, 0]]
        return rows if firsts.tobytes() == self.host[name].tobytes() else None

    def weights_to_host(self, names: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """Return new arrays with the device's values of `names`, by default of all variables. `host` is untouched."""
        names = list(self.program.variables if names is None else names)
        if remote := [name for name in names if not self.device.is_local(name)]:
            remedy = "These variables are held by several ranks, so all ranks must read the same ones together."
            agree(self.distribution, "a transfer of weights to the host", {"the list": repr(remote)}, remedy)
        self.run_transfer_entry(WEIGHTS_TO_HOST)
        with translated_errors():
            return {name: self.device.read(name) for name in names}

    def run_transfer_entry(self, entry: str) -> None:
        """Run the ops, if any, that go with a transfer of weights, such as storing shards back to their buffers."""
        if entry in self.program.entries:
            self._execute(entry, ArrayIO({}, {}), frozenset())

    def run(self, inputs: Arrays, outputs: Arrays, entry: str = MAIN) -> None:
        """Run with the caller's arrays. An output stream that `outputs` lacks is dropped."""
        self._agree_on_data(self._call_name(entry), "input", inputs, sampled=True)
        inputs = {name: merge_equal_replicas(array) for name, array in inputs.items()}
        shared = frozenset(name for name, array in inputs.items() if array.shape[1] == 1)
        own_inputs = {name: array if name in shared else array[:, self._own] for name, array in inputs.items()}
        self._execute(
            entry, ArrayIO(own_inputs, {name: array[:, self._own] for name, array in outputs.items()}), shared
        )
        if self.distribution.mode == "spread":
            for name in (name for name, stream in self.program.streams.items() if stream.direction == "out"):
                if name in outputs:
                    by_replica = outputs[name].swapaxes(0, 1)
                    by_replica[...] = self._gather_output(name, by_replica[self._own])
        self._finish_run()

    def run_with_callbacks(
        self, give: Callable[[str], np.ndarray], take: Callable[[str, np.ndarray], None], entry: str = MAIN
    ) -> None:
        """Run with functions that give and take one transfer, as (visible replicas, ...), in program order."""
        call = self._call_name(entry)
        agree(self.distribution, call)
        checksums: dict[str, int] = {}
        spread = self.distribution.mode == "spread"

        def give_own(name: str) -> np.ndarray:
            rows = give(name)
            if spread:
                checksums[name] = checksum(sample(rows), checksums.get(name, 0))
            return rows if len(rows) == 1 else rows[self._own]

        def take_all(name: str, rows: np.ndarray) -> None:
            take(name, self._gather_output(name, rows) if spread else rows)

        self._execute(entry, CallbackIO(give_own, take_all), frozenset())
        if spread:
            facts = {f"input '{name}'": f"checksum {value:08x}" for name, value in checksums.items()}
            agree(self.distribution, call, facts, SEEDING_REMEDY)
        self._finish_run()

    def replica_values(self, name: str) -> np.ndarray:
        """Return every replica's value or shard of a variable."""
        agree(self.distribution, "a read of every replica's value", {"the variable": name})
        self.run_transfer_entry(WEIGHTS_TO_HOST)
        with translated_errors():
            return self.device.read_replicas(name)

    def describe_drift(self, ignore: Collection[str] = ()) -> str:
        """Give a line for each variable that differs within its group, except those that match `ignore`."""
        self.run_transfer_entry(WEIGHTS_TO_HOST)
        return out_of_sync(self.device, ignore)

    def _finish_run(self) -> None:
        self.runs += 1
        self.restored.clear()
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

    def _call_name(self, entry: str) -> str:
        return f"run {joint_runs() + 1}" + (f" of '{entry}'" if entry != MAIN else "")

    def _execute(self, entry: str, io: HostIO, shared_streams: frozenset[str]) -> None:
        with translated_errors():
            self.engine.run(entry, io)
        if self.distribution.mode == "spread":
            self.device.uniformity.ran(entry, shared_streams)

    def _gather_output(self, name: str, own: np.ndarray) -> np.ndarray:
        with translated_errors():
            return self.distribution.collect(own, np.arange(self.program.replicas), f"gathering the output '{name}'")

    def _agree_on_data(self, call: str, kind: str, arrays: Arrays, sampled: bool = False) -> None:
        checked = sorted(arrays) if self.distribution.mode == "spread" else []
        facts = {f"{kind} '{name}'": describe(arrays[name], sampled) for name in checked}
        agree(self.distribution, call, facts, SEEDING_REMEDY)
