"""The variables that carry hyper-parameters which are not const, under PopART's names."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import numpy as np

from ipusim.formats import HALF_MAX
from ipusim.graph import Ir, Tensor
from ipusim.state import Variable
from ipusim.types import FLOAT16, HALVES, TensorType
from poprep import reserved
from poprep.optimizers.base import Batching, Optimizer
from poprep_collectives import Grouping

log = logging.getLogger("popart.transform")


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
        ir.main.add_variable(variable, host_value(value, dtype))
    return ir.tensors[name]


def hyperparameter_values(
    variables: Iterable[Variable], optimizer: Optimizer, batching: Batching
) -> dict[str, np.ndarray]:
    """Work out each hyper-parameter variable's value from its name, so that no Graph is needed."""

    def value(name: str) -> float:
        if reserved.SEPARATOR not in name:
            return optimizer.loss_scale.value
        stem, kind, owner = name.split(reserved.SEPARATOR, 2)
        return optimizer.rule(owner if kind == "specific" else None, batching).hyperparameters[stem].value

    return {v.name: host_value(value(v.name), v.type.dtype) for v in variables if v.role == "hyperparameter"}


def host_value(value: float, dtype: np.dtype) -> np.ndarray:
    """Return a hyper-parameter as an array. A float16 loss scale that is too large is clipped, with a warning."""
    if dtype == FLOAT16 and abs(value) > HALF_MAX:
        log.warning(
            "The loss scale, %g, is beyond float16, so gradients are scaled by only %g and updates will be too small. "
            "Lower it, or set SessionOptions.ensureFp32LossScaleTensor.",
            value,
            HALF_MAX,
        )
        value = np.copysign(HALF_MAX, value)
    return np.array(value, dtype)


def _type_name(dtype: np.dtype) -> str:
    return dtype.name.upper() if dtype in HALVES else "FLOAT"
