"""Upstream's private IR, as a facade over `ipusim.graph`. It holds no graph of its own."""

from popart.bindings import op, patterns, view
from popart.bindings.enums import CollectiveOperator, ExecutionContext, TensorType, TileSet
from popart.bindings.gradients import BwdGraphInfo, ExpectedConnection, ExpectedConnectionType
from popart.bindings.graph import Graph, GraphId, Ir, TopoCons
from popart.bindings.node import Op
from popart.bindings.tensor import Tensor
from popart.replica_grouping import ReplicaGrouping
