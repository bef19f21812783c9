"""From a front end's source to a session's core, by way of the compiler, the executable cache or a file.

HDF5 is imported only if a file is used.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ipusim.errors import popart_exception
from ipusim.garbage import collector_paused
from ipusim.program import Program
from ipusim.site import MAIN, WEIGHTS_FROM_HOST, WEIGHTS_TO_HOST
from poprep.compiler.custom import definitions_digest
from poprep.compiler.optimizers.base import Optimizer
from poprep.compiler.training.hyperparameters import hyperparameter_values
from poprep.compiler.training.seeds import SEED_NAME
from poprep.compiler.training.sharding import filled
from poprep.job.together import write_once
from poprep.session.core import SessionCore
from poprep.session.identity import ExecutableInfo, Identity
from poprep.session.protocol import Traits
from poprep.session.seeds import choose_first_seed, restart_seeds, seed_words
from poprep.session.settings import Settings
from poprep.session.sources import Source
from poprep.session.synthetic import synthetic_inputs

if TYPE_CHECKING:
    from poprep.session.executable_file import Executable

CUSTOM_OPS_FACT = "the custom ops' code"
_FILLED_ROLES = ("accumulator", "loss_scale", "seed", "rng_state")
_STATE_ROLES = ("optimizer_state", "accumulator", "loss_scale")

_log = logging.getLogger("popart.session")


class Compilation:
    """Call `build` or `load` for the Program and its initial values, and then `start` for the core that runs it."""

    program: Program
    host: dict[str, np.ndarray]
    """Each variable's initial value, until the core takes them."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source, self.settings, self.optimizer = source, settings, source.step.optimizer
        self.folded: frozenset[str] = frozenset()
        self.deserialized = False
        self._cache = settings.cache if source.is_storable else None
        self._cached: Path | None = None
        """The file in the cache that matches."""
        self._defaults: Mapping[str, Any] = {}
        """The number that fills a variable, unless the model or the optimizer gives its first value."""
        self._saved_seed: np.ndarray | None = None

    @collector_paused()
    def build(self) -> None:
        """Take the Program from the cache, or else compile it."""
        for path, executable in self._lookup():
            if self._restore(executable, path, self.source.values):
                self._cached = path
                return
        _log.info("Starting compilation")
        self.program, self.host, self.folded, resumed = self.source.compile(self.settings)
        plain = [name for name, x in self.program.variables.items() if x.role in _FILLED_ROLES and name not in resumed]
        self._defaults = {x: self.host[x].flat[0].item() if self.host[x].size else 0 for x in plain}

    def differences(self, executable: Executable, released: Collection[str] = ()) -> list[str]:
        """Name what a file was compiled for and this source was not. `released` tensors have lost their values."""
        assert executable.identity
        return executable.identity.differences(self._identify(executable.identity.folded.keys() - set(released)))

    def load(self, executable: Executable, path: Path, own: Mapping[str, np.ndarray] | None = None) -> None:
        """Take the Program from a file that has no `differences`. `own` stands in for the source's values."""
        if not self._restore(executable, path, self.source.values if own is None else lambda program: own):
            raise popart_exception(
                f"The executable '{path}' lacks initial values that this model does not have either. "
                "Save it with its variables."
            )

    def start(self, stale: set[str] | None = None, **traits: Any) -> SessionCore:
        """Return a core for the Program. `traits` are fields of `Traits`. For `stale`, see `HostWeights`."""
        settings, optimizer = self.settings, self.optimizer
        known = Traits(settings.name, settings.architecture, self, optimizer is not None, optimizer)
        shared = {**settings.shared, "the batches of a run": self.source.step.batches}
        host, self.host = self.host, {}
        core = SessionCore(self.program, host, settings.distribution, shared, replace(known, **traits), stale)
        choose_first_seed(core, self._saved_seed if settings.seed is None else seed_words(settings.seed))
        self.synthetic = synthetic_inputs(self.program, settings.synthetic)
        """The inputs of every run, if they are made up."""
        return core

    def load_engine(self, core: SessionCore) -> None:
        """Give the device its seed and hyper-parameters. Weights are sent separately."""
        restart_seeds(core)
        self._send_hyperparameters(core)

    def use_optimizer(self, core: SessionCore, optimizer: Optimizer, is_loaded: bool = True) -> None:
        """Take the values of an optimizer that differs in nothing that is compiled in."""
        self.optimizer, core.traits = optimizer, replace(core.traits, optimizer=optimizer)
        core.host.update(hyperparameter_values(core.program.variables.values(), optimizer, self.source.step.batching))
        if is_loaded:
            self._send_hyperparameters(core)

    @property
    def identity(self) -> Identity:
        return self._identify(self.folded)

    def info(self) -> ExecutableInfo:
        hash = self.identity.hash
        path = self._cached or (self._cache and self._cache / f"{hash}.popef")
        return ExecutableInfo(hash, path, self._cached is not None, self.deserialized)

    def contents(self, program: Program, variables: Mapping[str, np.ndarray] | None = None) -> Executable:
        """Return what a file holds. `program` is the core's, whose constants a checkpoint may have replaced."""
        from poprep.session.executable_file import Executable

        identity, metadata = self.identity, {**self.settings.metadata, **_described(program, self.source)}
        stored = program if self.settings.saves_program else replace(program, entries={}, constants={})
        executable = Executable(identity.hash, stored if self.source.is_storable else None, metadata, identity)
        return replace(executable, defaults=self._defaults, variables=dict(variables or {}))

    def fill_cache(self, program: Program, variables: Mapping[str, np.ndarray] | None = None) -> None:
        """Write the file unless it was found. The ranks of a spread job return once it exists."""
        if self._cache:
            from poprep.session import cache

            path = self._cache / f"{self.identity.hash}.popef"

            def write() -> None:
                if not self._cached:
                    cache.store(path, replace(self.contents(program, variables), from_cache=True))

            write_once(self.settings.distribution, "filling the executable cache", write)

    def refresh(self) -> None:
        """Look in the cache again. The Program stays, as one found there would be the same."""
        self._cached = next((path for path, _ in self._lookup()), None)

    def _lookup(self) -> Iterator[tuple[Path, Executable]]:
        if self._cache:
            from poprep.session import cache

            yield from cache.lookup(self._cache, self._identify)

    def _identify(self, folded: Collection[str]) -> Identity:
        return Identity(self._facts, self.source.value_digests(folded))

    @cached_property
    def _facts(self) -> dict[str, str]:
        custom = {CUSTOM_OPS_FACT: definitions_digest()} if self.source.has_custom_ops else {}
        return {**self.settings.facts, **custom, **self.source.facts}

    def _restore(
        self, executable: Executable, path: Path, values_for: Callable[[Program], Mapping[str, np.ndarray]]
    ) -> bool:
        """Join a file's Program with the model's own values, unless a variable would be left without one."""
        assert executable.program and executable.identity
        program, own = executable.program, values_for(executable.program)
        values: dict[str, Any] = {**executable.defaults, **self._optimizer_values(program, own)}
        # The cache's copy of the state may stem from another model's weights, and a hit must change no result.
        if not executable.from_cache:
            state = [name for name, variable in program.variables.items() if variable.role in _STATE_ROLES]
            values |= {name: executable.variables[name] for name in state if name in executable.variables}
        host = {}
        for name, variable in program.variables.items():
            value = self.source.host_value(variable, own[name]) if name in own else values.get(name)
            if value is None:
                return False
            host[name] = value if name in own else filled(variable, value)
        constants = {key: own.get(key, data) for key, data in program.constants.items()}
        self.program, self.host = replace(program, constants=constants), host
        self.folded, self._defaults = frozenset(executable.identity.folded), executable.defaults
        self._saved_seed, self.deserialized = executable.variables.get(SEED_NAME), True
        _log.info("Loading serialized PopART executable from %s", path)
        return True

    def _optimizer_values(self, program: Program, own: Mapping[str, np.ndarray]) -> dict[str, np.ndarray | float]:
        """Return the hyper-parameters, and the array or the number that each tensor of the state starts from."""
        if not (optimizer := self.optimizer):
            return {}
        batching = self.source.step.batching
        return {
            state.name.format(name): state.initial(own[name]) if callable(state.initial) else state.initial
            for name, variable in program.variables.items()
            if variable.role == "weight"
            for state in optimizer.rule(name, batching).states
        } | hyperparameter_values(program.variables.values(), optimizer, batching)

    def _send_hyperparameters(self, core: SessionCore) -> None:
        if names := [name for name, variable in core.program.variables.items() if variable.role == "hyperparameter"]:
            core.weights_from_host(names)


def _described(program: Program, source: Source) -> dict[str, Any]:
    types = [(name, x.direction, x.type.dtype, x.type.shape) for name, x in program.streams.items()]
    types += [(name, x.role, x.type.dtype, x.host_shape) for name, x in program.variables.items()]  # type: ignore[misc]
    anchors = {x: {"name": x, "use": use, "dtype": dtype.name, "shape": list(shape)} for x, use, dtype, shape in types}
    return {
        "device_iterations": source.step.batches * source.step.batching.micro_batches,
        "is_inference": source.step.optimizer is None,
        "seed_handle": SEED_NAME if SEED_NAME in program.variables else "",
        "anchors": list(anchors.values()),
        "programs": {"load": WEIGHTS_FROM_HOST, "main": MAIN, "save": WEIGHTS_TO_HOST},
    }
