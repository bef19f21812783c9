"""PopART's random seeds: one variable, from which each replica, micro-batch and op derives its own."""

from __future__ import annotations

import itertools
from typing import cast

import numpy as np

from ipusim.graph import Graph, Tensor
from ipusim.ops.creation import ReplicaIndex
from ipusim.ops.elementwise import Add
from ipusim.ops.random import SEED, DeriveSeed
from ipusim.site import Site
from ipusim.state import Role, Variable
from ipusim.value import Value, constant
from poprep.compiler import reserved
from poprep_collectives import Grouping

SEED_NAME = reserved.SEED
ROUNDING_STATE_NAME = reserved.ROUNDING_STATE


class Seeds:
    """The variable holds replica 0's seed. Replica r uses (word0 + r, word1), and each micro-batch adds (R, 1)."""

    def __init__(self, micro_batch: Graph) -> None:
        self._graph = micro_batch
        self._salts = itertools.count()
        self._current: Value | None = None

    def derive(self) -> Value:
        """Return a seed that no other op has."""
        if self._current is None:
            self._current = self._advance()
        return DeriveSeed(next(self._salts))(self._current)

    def add_rounding_state(self) -> str:
        """Add the variable that drives stochastic rounding, and return its name. The host starts it from the seed."""
        self._variable(SEED_NAME, "seed")
        return self._variable(ROUNDING_STATE_NAME, "rng_state").id

    def _variable(self, name: str, role: Role) -> Tensor:
        ir = self._graph.ir
        if name not in ir.tensors:
            ir.main.add_variable(Variable(name, SEED, Grouping.strided(ir.replicas), role=role), np.zeros(2, np.uint32))
        return ir.tensors[name]

    def _advance(self) -> Value:
        seed = self._variable(SEED_NAME, "seed")
        with self._graph.building(Site()):
            step = cast(Tensor, constant(np.array([self._graph.ir.replicas, 1], np.uint32)))
            (advanced,) = self._graph.add(Add(), [seed, step], writes=0).outputs
            return advanced + ReplicaIndex()() * constant(np.array([1, 0], np.uint32))
