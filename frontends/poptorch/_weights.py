"""The tensors of a model that are variables of its program."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from ipusim.state import Variable
from ipusim.types import TensorType
from poprep.compiler.groups import GroupRule
from poptorch._guards.reads import Place
from poptorch._tensors import device_dtype, is_supported, to_array
from poptorch._trees import leaves
from poptorch.poptorch_core import Error


@dataclass(eq=False)
class Weight:
    """One tensor. Tied ones are one Weight, under the first of their names."""

    tensor: torch.Tensor
    kind: Literal["Parameter", "Buffer", "Tensor"]
    """A "Tensor" is no part of the `state_dict`: the optimizer was given it, or it has been seen to change."""
    place: Place | None = None
    """Where the model keeps it, unless that is inside a container."""
    is_statistic: bool = False
    """It belongs to a batch norm or an instance norm, whose statistics each replica keeps for itself."""
    is_trained: bool = False


Weights = Mapping[str, Weight]


def find_weights(module: torch.nn.Module, optimizer: Any, changing: Iterable[Place]) -> dict[str, Weight]:
    """Return the module's parameters and buffers, the optimizer's other tensors, and those in the `changing` places."""
    first: dict[int, tuple[str, Weight]] = {}

    def add(name: str, x: Any, *facts: Any) -> None:
        if isinstance(x, torch.Tensor) and id(x) not in first and is_supported(x.dtype) and x.layout == torch.strided:
            first[id(x)] = name, Weight(x, *facts)

    parts = [(f"{path}." if path else "", part) for path, part in module.named_modules()]
    for prefix, part in parts:
        for key, x in part._parameters.items():
            add(prefix + key, x, "Parameter", Place(part._parameters, key))
    for prefix, part in parts:
        for key, x in part._buffers.items():
            is_statistic = isinstance(part, torch.nn.modules.batchnorm._NormBase)
            add(prefix + key, x, "Buffer", Place(part._buffers, key), is_statistic)
    given = [x for group in optimizer.param_groups for x in group["params"]] if optimizer else []
    for index, x in enumerate(given):
        add(f"optimizer.params[{index}]", x, "Tensor")
    for place in changing:
        for path, x in leaves(value := place.get(), place.label):
            taken = {name for name, _ in first.values()}
            name = next(name for count in itertools.count() if (name := path + "'" * count) not in taken)
            add(name, x, "Tensor", place if x is value else None)
    for x in given:
        if id(x) in first:
            first[id(x)][1].is_trained = x.requires_grad
    return dict(first.values())


def variables_of(weights: Weights, replicas: int, sharings: Mapping[str, GroupRule]) -> dict[str, Variable]:
    """Describe each weight on the device. `sharings` says which differ between groups of replicas."""
    variables = {}
    for name, tensor in ((name, weight.tensor) for name, weight in weights.items()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Error(f"'{name}' has no values yet. Load the model's weights, or run a lazy module once on the CPU.")
        sharing = sharings.get(name, GroupRule())
        grouping, shape = sharing.grouping(replicas), tuple(tensor.shape)
        if sharing.all_replicas and sharing.kind != "All" and shape[:1] == (replicas,):  # As an earlier read left it.
            shape = (grouping.count, *shape[1:])
        if sharing.kind != "All" and grouping.count == 1 and shape[:1] == (1,):  # A variable of one group has no axis.
            shape = shape[1:]
        type = TensorType(sharing.shape_on_replica(shape, replicas, name), device_dtype(tensor.dtype))
        variables[name] = Variable(name, type, grouping, all_replicas=sharing.all_replicas)
    return variables


def host_view(tensor: torch.Tensor, variable: Variable) -> np.ndarray:
    """Return the tensor in the shape and type that the device is given. It shares the tensor's memory if it can."""
    array = to_array(tensor, f"'{variable.name}'").astype(variable.type.dtype, copy=False)
    is_per_replica = variable.all_replicas and array.shape == (variable.grouping.replicas, *variable.whole_shape)
    if array.shape != variable.host_shape and is_per_replica:
        array = array[variable.grouping.members[:, 0]].reshape(variable.host_shape)
    if array.shape == (1, *variable.host_shape):
        array = array[0, ...]
    if array.shape != variable.host_shape:
        raise Error(
            f"'{variable.name}' has the shape {list(array.shape)}, but the program needs {list(variable.host_shape)}. "
            "Use a new optimizer, or load this model's own state."
        )
    return array
