"""Tensors, and the ways to make one without an op."""

from collections.abc import Iterable

import numpy as np

from popxl.tensor.base import Constant as Constant
from popxl.tensor.base import Tensor as Tensor
from popxl.tensor.base import TensorByRef as TensorByRef
from popxl.tensor.base import Variable as Variable
from popxl.tensor.creation import constant as constant
from popxl.tensor.creation import graph_input as graph_input
from popxl.tensor.creation import graph_output as graph_output
from popxl.tensor.creation import variable as variable
from popxl.tensor.remote import remote_replica_sharded_variable as remote_replica_sharded_variable
from popxl.tensor.remote import remote_variable as remote_variable
from popxl.tensor.remote import replica_sharded_buffer as replica_sharded_buffer
from popxl.tensor.remote import replica_sharded_variable as replica_sharded_variable
from popxl.tensor.spec import TensorSpec as TensorSpec

ScalarType = int | float | bool
HostTensor = np.ndarray | Iterable[ScalarType]
HostScalarTensor = ScalarType | HostTensor
TensorLike = Tensor | HostScalarTensor
host_tensor_types = (np.ndarray, Iterable)
"""A PyTorch tensor is an Iterable."""
