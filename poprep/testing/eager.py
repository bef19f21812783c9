"""Holding a PopTorch executor against plain PyTorch."""

from __future__ import annotations

from typing import Any


def assert_matches_pytorch(executor: Any, *batch: Any, rtol: float = 1e-3, atol: float = 1e-6, **named: Any) -> None:
    """Assert that a step on the executor's replicas equals one in eager PyTorch on the same global batch.

    The error names the first module whose result or gradient differs. Both steps run on copies of the model, with
    dropout off, so the executor, its model and its optimizer stay as they are. `batch` and `named` are the arguments of
    one call. For 16-bit models, raise `rtol` to about 3e-2.
    """
    __tracebackhide__ = True
    if not (compare := getattr(type(executor), "__poprep_against_eager__", None)):
        raise TypeError(f"Expected a poptorch.trainingModel or inferenceModel, but got {type(executor).__name__}.")
    if mismatch := compare(executor, batch, named, rtol=rtol, atol=atol):
        raise AssertionError(mismatch)
