"""PopXL's Python API, on poprep's simulator."""

from popxl import ops, transforms
from popxl.context import gcg, get_current_graph, in_sequence
from popxl.dtypes import bool, dtype, float16, float32, int32, uint32
from popxl.graph import Graph
from popxl.ir import Ir
from popxl.random_seed import create_seeds
from popxl.replica_grouping import ReplicaGrouping
from popxl.session import Session
from popxl.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from popxl.tensor import Tensor, TensorByRef, constant, replica_sharded_variable, variable
