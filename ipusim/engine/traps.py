"""Observers that stop a run at a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ipusim.engine.exchange import reduces
from ipusim.engine.rows import Rows
from ipusim.engine.team import Team
from ipusim.errors import popart_runtime_error, poplar_application_runtime_error
from ipusim.ops.elementwise import Greater, Less
from ipusim.ops.random import RoundWithKeys
from ipusim.ops.transfer import HostLoad
from ipusim.program import Instruction


def trap_faults(instruction: Instruction, team: Team, inputs: list[Rows], outputs: list[Rows]) -> None:
    """An observer that raises when arithmetic makes a new NaN or infinity, or when a NaN is put in order."""
    if isinstance(instruction.op, RoundWithKeys):  # It may overflow. Its other inputs are noise.
        inputs = inputs[:1]
    elif instruction.op.exact or instruction.regions or not inputs:
        return
    if isinstance(instruction.op, Greater | Less):
        faulty, event = _holding(np.isnan, inputs, team), "compared a NaN"
    elif (faulty := _not_finite(outputs, team)).any():
        new_nan = _holding(np.isnan, outputs, team) & ~_holding(np.isnan, inputs, team)  # Such as 0 times infinity.
        faulty, event = new_nan | (faulty & ~_not_finite(inputs, team)), "made a NaN or an infinity"
    if faulty.any():
        raise poplar_application_runtime_error(
            f"Floating-point exception: {instruction} {event} on replica {team.replicas[faulty.argmax()]}. Check its "
            "inputs, or turn enableFloatingPointChecks off."
        )


class FiniteCheck:
    """An observer that raises at the first NaN, and at the first infinity that does not stem from a constant."""

    def __init__(self, replicas: int) -> None:
        self.run = 1
        self._micro_batches = np.ones(replicas, np.int64)

    def start(self, run: int) -> None:
        """Note the number of the run that begins."""
        self.run, self._micro_batches[:] = run, 1

    def __call__(self, instruction: Instruction, team: Team, inputs: list[Rows], outputs: list[Rows]) -> None:
        op = instruction.op
        if isinstance(op, HostLoad):  # Its last result is the stream's cursor.
            self._micro_batches[team.replicas] = np.maximum(
                self._micro_batches[team.replicas], outputs[-1].per_replica()
            )
        if instruction.regions or not (faulty := _not_finite(outputs, team)).any():
            return
        has_nan = _holding(np.isnan, outputs, team)
        # Collectives are observed without their inputs.
        may_make_infinity = isinstance(op, HostLoad) or reduces(op) or (bool(inputs) and not op.exact)
        faulty = has_nan | (faulty & ~_not_finite(inputs, team) & may_make_infinity)
        if faulty.any():
            first = faulty.argmax()
            what, replica = "a NaN" if has_nan[first] else "an infinity", team.replicas[first]
            if _holding(np.isnan, inputs, team)[first]:  # No op made it, or that one would have raised.
                event = f"was given {what} that was already in a variable"
            else:
                event = f"read {what} from the host" if isinstance(op, HostLoad) else f"made {what}"
            raise popart_runtime_error(
                f"POPREP_CHECK=finite: {instruction} {event} on replica {replica}, in run {self.run}, micro-batch "
                f"{self._micro_batches[replica]}."
            )


def _not_finite(values: list[Rows], team: Team) -> np.ndarray:
    return _holding(lambda data: ~np.isfinite(data), values, team)


def _holding(test: Callable[[np.ndarray], np.ndarray], values: list[Rows], team: Team) -> np.ndarray:
    """Tell for each replica whether any element of `values` passes `test`."""
    found = np.zeros(team.size, bool)
    for value in values:
        found |= np.any(test(value.data).reshape(len(value.data), value.data[0].size), axis=1)[value.sharing.row_of]
    return found
