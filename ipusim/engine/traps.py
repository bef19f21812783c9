"""Floating-point traps."""

from __future__ import annotations

import numpy as np

from ipusim.engine.rows import Rows
from ipusim.engine.team import Team
from ipusim.errors import poplar_application_runtime_error
from ipusim.program import Instruction


def trap_faults(instruction: Instruction, team: Team, inputs: list[Rows], outputs: list[Rows]) -> None:
    """An observer that raises when arithmetic makes a NaN or an infinity out of finite inputs."""
    if instruction.op.exact or instruction.regions or not inputs:
        return
    if (faulty := _not_finite(outputs, team)).any() and (faulty := faulty & ~_not_finite(inputs, team)).any():
        raise poplar_application_runtime_error(
            f"Floating-point exception: {instruction} made a NaN or an infinity on replica "
            f"{team.replicas[faulty.argmax()]}. Check its inputs, or turn enableFloatingPointChecks off."
        )


def _not_finite(values: list[Rows], team: Team) -> np.ndarray:
    found = np.zeros(team.size, bool)
    for value in values:
        found |= ~np.isfinite(value.data).all(axis=tuple(range(1, value.data.ndim)))[value.sharing.row_of]
    return found
