"""A module's parameters and buffers, as the variables of a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from ipusim.state import Variable
from ipusim.types import TensorType
from poprep.onnx.marks import Sharing
from poprep.session.host_arrays import host_copy
from poptorch._tensors import device_dtype, is_supported, to_array
from poptorch.poptorch_core import Error


@dataclass(eq=False)
class Weight:
    """One parameter or buffer. Tied weights are one Weight, under the first of their names."""

    name: str
    tensor: torch.Tensor
    module: torch.nn.Module
    key: str
    """Its name within `module`."""
    kind: Literal["Parameter", "Buffer"]
    variable: Variable

    @property
    def table(self) -> Mapping[str, Any]:
        return self.module._parameters if self.kind == "Parameter" else self.module._buffers

    @property
    def is_trained(self) -> bool:
        return self.kind == "Parameter" and self.tensor.requires_grad

    @property
    def is_statistic(self) -> bool:
        """It belongs to a batch norm or an instance norm, whose statistics each replica keeps for itself."""
        return self.kind == "Buffer" and isinstance(self.module, torch.nn.modules.batchnorm._NormBase)

    def host_value(self) -> np.ndarray:
        """Return a copy of the tensor, in the shape and type that the device is given."""
        variable = self.variable
        array = to_array(self.tensor, f"'{self.name}'").astype(variable.type.dtype, copy=False)
        if array.shape != variable.host_shape and _is_per_replica(array.shape, variable):
            array = array[variable.grouping.members[:, 0]].reshape(variable.host_shape)
        if array.shape != variable.host_shape:
            raise Error(
                f"'{self.name}' has the shape {list(array.shape)}, but the model was compiled with "
                f"{list(variable.host_shape)}. Call destroy() to compile it anew."
            )
        return host_copy(array)


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return each distinct parameter and buffer that a device can hold, under its first name in the `state_dict`."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if is_supported(tensor.dtype) and tensor.layout == torch.strided:
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def weights_of(module: torch.nn.Module, replicas: int, sharings: Mapping[str, Sharing]) -> list[Weight]:
    """Describe the module's weights. `sharings` says which differ between groups of replicas."""
    weights = []
    for name, tensor in named_tensors(module).items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Error(f"'{name}' has no values yet. Load the model's weights, or run a lazy module once on the CPU.")
        sharing, (path, _, key) = sharings.get(name, Sharing()), name.rpartition(".")
        grouping, shape = sharing.grouping(replicas), tuple(tensor.shape)
        if sharing.all_replicas and grouping.count > 1 and shape[:1] == (replicas,):  # As an earlier read left it.
            shape = (grouping.count, *shape[1:])
        type = TensorType(sharing.shape_on_replica(shape, replicas, name), device_dtype(tensor.dtype))
        variable = Variable(name, type, grouping, all_replicas=sharing.all_replicas)
        owner = module.get_submodule(path)
        weights.append(
            Weight(name, tensor, owner, key, "Parameter" if key in owner._parameters else "Buffer", variable)
        )
    return weights


def _is_per_replica(shape: tuple[int, ...], variable: Variable) -> bool:
    return variable.all_replicas and shape == (variable.grouping.replicas, *variable.whole_shape)
