"""The replicas that run a region together, and what they run it with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ipusim.engine.rows import Rows, Sharing, selector
from ipusim.program import Instruction, Program, Region
from poprep_collectives import Layout
from poprep_collectives.transport import Transport

if TYPE_CHECKING:
    from ipusim.engine.host import HostIO
    from ipusim.engine.store import Store


class Team:
    """Some of this rank's replicas: all of them, a block, or those that took one side of a branch."""

    def __init__(self, replicas: np.ndarray, first_owned: int, is_block: bool = False) -> None:
        self.replicas = replicas
        """Global numbers, ascending."""
        self.size = len(replicas)
        self.first_owned = first_owned
        self.positions = replicas - first_owned
        """Their places among the rank's replicas."""
        self.selector = selector(self.positions)
        self.is_block = is_block
        """Already small enough, so not to be cut again."""
        self.key = replicas.tobytes()
        self.same = Sharing.same(self.size)
        self.distinct = Sharing.distinct(self.size)

    def subset(self, positions: np.ndarray, is_block: bool = False) -> Team:
        return Team(self.replicas[positions], self.first_owned, is_block or self.is_block)


Observer = Callable[[Instruction, Team, list[Rows], list[Rows]], None]
"""Called after each instruction with its inputs and outputs, on whichever thread ran it."""


@dataclass
class Runtime:
    """Everything that one run can touch."""

    program: Program
    layout: Layout
    transport: Transport
    store: Store
    io: HostIO
    observer: Observer | None
    run_region: Callable[[Region, list[Rows], Team, Runtime], list[Rows]]
    """Empties the list of arguments, so that the region can overwrite those that nobody else holds."""


Performer = Callable[[list[Rows], Team, Runtime], list[Rows]]
"""Runs one instruction. It may empty the list of arguments."""
