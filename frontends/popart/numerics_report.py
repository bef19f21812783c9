"""Comparing the weight updates of two frameworks."""

from __future__ import annotations

import numpy as np

from ipusim.errors import popart_exception
from popart._session.model_file import Checkpoint
from poprep.onnx.files import ModelSource


class NumericsReport:
    """Compares how two frameworks changed a model's weights, from four ONNX models.

    A0 and A1 are one framework's model before and after training, B0 and B1 the other's.
    """

    def __init__(self, A0: ModelSource, A1: ModelSource, B0: ModelSource, B1: ModelSource) -> None:
        models = [Checkpoint(source).initializers() for source in (A0, A1, B0, B1)]
        shapes = [{name: array.shape for name, array in model.items()} for model in models]
        if any(other != shapes[0] for other in shapes):
            raise popart_exception(f"The four models must have the same initializers, but they have {shapes}.")
        self._errors: dict[str, float] = {}
        for name in sorted(models[0]):
            a0, a1, b0, b1 = (model[name].astype(np.float64) for model in models)
            a, b, difference = (float(np.sum(x * x)) for x in (a1 - a0, b1 - b0, (a1 - a0) - (b1 - b0)))
            self._errors[name] = difference / ((a * b) ** 0.5 + 1e-8)

    def getRelativeErrors(self) -> dict[str, float]:
        """Return |dA - dB|² / (|dA| |dB| + 1e-8) for each initializer, where dA and dB are its two changes."""
        return dict(self._errors)

    def report(self, tensorId: str, /) -> str:
        """Return one initializer's relative error as a line of text."""
        if tensorId not in self._errors:
            raise popart_exception(f"No report available for {tensorId}. The initializers are {list(self._errors)}.")
        return f"|dA - dB|^2 / (|dA||dB| + 1e-8) = {self._errors[tensorId]:g}"

    def fullReport(self) -> str:
        """Return the report of every initializer."""
        return "".join(f"\n{name} : \n{self.report(name)}" for name in self._errors)
