"""Which variables are provably equal within their groups, across all ranks.

Every rank reaches the same answer without a message. A rank can then read such a variable from its own replicas, so
`if rank == 0: read the weights` works, while a variable that may differ still comes from its group's first replica.
"""

from __future__ import annotations

from functools import lru_cache, partial

import numpy as np

from ipusim.engine.prediction import predict
from ipusim.engine.rows import Sharing
from ipusim.engine.team import Team
from ipusim.program import Program


class Uniformity:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.everyone = Team(np.arange(program.replicas), 0)
        self.sharing: dict[str, Sharing] = {}
        self._predict = lru_cache(maxsize=16)(partial(_results, program, self.everyone))

    def wrote(self, name: str, labels: np.ndarray) -> None:
        """Replicas with equal labels were given equal values."""
        self.sharing[name] = Sharing.of(labels)

    def ran(self, entry_name: str, shared_streams: frozenset[str]) -> None:
        entry = self.program.entries[entry_name]
        inputs = tuple(self.sharing.get(name, self.everyone.same) for name in entry.reads)
        self.sharing.update(zip(entry.writes, self._predict(entry_name, inputs, shared_streams)))

    def may_drift(self, entry_name: str) -> set[str]:
        """Return the variables that a run may leave different on replicas that were loaded alike."""
        entry, variables = self.program.entries[entry_name], self.program.variables
        loaded = {name: Sharing.of(variable.holdings) for name, variable in variables.items()}
        inputs = tuple(loaded.get(name, self.everyone.same) for name in entry.reads)
        return {
            name
            for name, after in zip(entry.writes, self._predict(entry_name, inputs, frozenset()))
            if name in loaded and (after.row_of != after.row_of[loaded[name].first][loaded[name].row_of]).any()
        }

    def is_uniform(self, name: str) -> bool:
        variable = self.program.variables[name]
        rows = self.sharing.get(name, self.everyone.same).row_of[variable.grouping.members]
        return variable.remote is None and bool((rows == rows[:, :1]).all())


def _results(
    program: Program, team: Team, entry_name: str, inputs: tuple[Sharing, ...], shared_streams: frozenset[str]
) -> list[Sharing]:
    region = program.entries[entry_name].region
    known = dict(zip(region.parameters, inputs))
    predict(region.instructions, known, team, shared_streams)
    return [known[slot] for slot in region.results]
