"""Tensors, and the ways to make one without an op."""

from collections.abc import Iterable

import numpy as np

from popxl.tensor.base import Constant, Tensor, TensorByRef, Variable
from popxl.tensor.creation import constant, graph_input, graph_output, variable
from popxl.tensor.remote import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    replica_sharded_variable,
)
from popxl.tensor.spec import TensorSpec

ScalarType = int | float | bool
HostTensor = np.ndarray | Iterable[ScalarType]
HostScalarTensor = ScalarType | HostTensor
TensorLike = Tensor | HostScalarTensor
host_tensor_types = (np.ndarray, Iterable)
"""A PyTorch tensor is an Iterable."""
