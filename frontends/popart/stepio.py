"""The host arrays of a run, and of a weight transfer."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np


class PyStepIO:
    def __init__(self, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> None:
        self._inputs = dict(inputs)
        self._outputs = dict(outputs)


class PyWeightsIO:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self._weights = dict(weights)
