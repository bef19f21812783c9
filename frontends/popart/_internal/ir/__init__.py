"""Upstream's private IR, as a facade over `ipusim.graph`. It holds no graph of its own."""

from popart._internal.ir import op, patterns, view
from popart._internal.ir.collectives import CollectiveOperator, ReplicaGrouping
from popart._internal.ir.enums import ExecutionContext, TensorType, TileSet
from popart._internal.ir.gradients import BwdGraphInfo, ExpectedConnection, ExpectedConnectionType
from popart._internal.ir.graph import Graph, GraphId, Ir, TopoCons
from popart._internal.ir.node import Op
from popart._internal.ir.tensor import Tensor
