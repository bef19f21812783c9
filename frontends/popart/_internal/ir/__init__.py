"""Upstream's private IR, as a facade over `ipusim.graph`. It holds no graph of its own."""

from popart._internal.ir.collectives import CollectiveOperator, ReplicaGrouping
from popart._internal.ir.graph import Ir, Op
