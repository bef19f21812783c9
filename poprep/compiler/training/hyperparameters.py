"""The variables that carry hyper-parameters which are not const, under PopART's names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ipusim.formats import HALF_MAX
from ipusim.graph import Ir, Tensor
from ipusim.state import Variable
from ipusim.types import FLOAT16, HALVES, TensorType
from poprep.compiler import reserved
from poprep.compiler.optimizers.base import Batching, Optimizer
from poprep_collectives import Grouping


def loss_scale_name(loss_dtype: np.dtype) -> str:
    """Return the name of the loss scale's variable."""
    return reserved.LOSS_SCALING + _type_name(loss_dtype)


def hyperparameter_name(stem: str, weight: Tensor, optimizer: Optimizer) -> str:
    """Return the name of the variable that a weight reads: its own, or the one for all weights of its type."""
    if weight.id in optimizer.specific:
        return reserved.specific_prefix(stem) + weight.id
    return reserved.default_prefix(stem) + _type_name(weight.dtype)


def hyperparameter(ir: Ir, name: str, value: float, dtype: np.dtype) -> Tensor:
    """Return the variable of that name, which the first call adds. Every IPU has a copy."""
    if name not in ir.tensors:
        variable = Variable(name, TensorType((), dtype), Grouping.strided(ir.replicas), role="hyperparameter")
        ir.main.add_variable(variable, np.array(value, dtype))
    return ir.tensors[name]


def hyperparameter_values(
    variables: Iterable[Variable], optimizer: Optimizer, batching: Batching
) -> dict[str, np.ndarray]:
    """Work out each hyper-parameter variable's value from its name, so that no Graph is needed."""
    variables = [variable for variable in variables if variable.role == "hyperparameter"]
    if any(variable.type.dtype == FLOAT16 for variable in variables):  # Only the loss scale can have that type.
        optimizer = within_float16(optimizer)

    def value(name: str) -> float:
        if reserved.SEPARATOR not in name:
            return optimizer.loss_scale.value
        stem, kind, owner = name.split(reserved.SEPARATOR, 2)
        return optimizer.rule(owner if kind == "specific" else None, batching).hyperparameters[stem].value

    return {v.name: np.array(value(v.name), v.type.dtype) for v in variables}


def within_float16(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer with the nearest loss scale that float16 holds, so that it divides by the scale in use."""
    scale = optimizer.loss_scale
    size = np.clip(abs(scale.value), float(np.finfo(FLOAT16).smallest_normal), HALF_MAX)
    return replace(optimizer, loss_scale=replace(scale, value=float(np.copysign(size, scale.value))))


def _type_name(dtype: np.dtype) -> str:
    return dtype.name.upper() if dtype in HALVES else "FLOAT"
