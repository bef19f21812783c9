"""Optimizers under PopART's names."""

from __future__ import annotations

from collections.abc import Mapping

from ipusim.errors import popart_exception
from poprep.optimizers import adam, base, sgd

__all__ = ["SGD", "Adam", "ConstSGD", "Optimizer"]

Values = Mapping[str, tuple[float, bool]]


class Optimizer:
    _core: base.Optimizer


class SGD(Optimizer):
    def __init__(self, pyd: Values) -> None:
        self._core = sgd.Sgd(*_numbers(pyd, defaultMomentum=0.0))


class ConstSGD(SGD):
    def __init__(self, learning_rate: float) -> None:
        super().__init__({"defaultLearningRate": (learning_rate, True)})


class Adam(Optimizer):
    def __init__(self, values: Values) -> None:
        self._core = adam.Adam(*_numbers(values, defaultBeta1=0.9, defaultBeta2=0.999, defaultEps=1e-6))


def _numbers(values: Values, **own: float) -> list[float]:
    defaults = {"defaultLearningRate": 0.1, "defaultWeightDecay": 0.0, "lossScaling": 1.0, **own}
    if unknown := values.keys() - defaults.keys():
        raise popart_exception(f"Invalid optimizer keys {sorted(unknown)}. The valid keys are {list(defaults)}.")
    return [values[key][0] if key in values else default for key, default in defaults.items()]
