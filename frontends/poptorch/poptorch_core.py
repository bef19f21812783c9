"""PopTorch's exceptions, under the name of the module that programs import them from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from popart.exceptions import OutOfMemoryException, popart_exception, poplar_exception, poplar_runtime_error


class Error(Exception):
    """A fault that PopTorch or the layers beneath it found.

    `type` names the layer's own exception, `message` is the text, and `location` the model's line if one is known.
    """

    def __init__(self, text: str, type: str = "poptorch_py_error", location: str = "") -> None:
        super().__init__(text)
        self.type, self.message, self.location = type, text, location

    def __str__(self) -> str:
        return f"'{self.type}': {self.message}" + (f"\nAt {self.location}" if self.location else "")


class RecoverableError(Error):
    """A fault of the hardware that `recovery_action` would clear. A simulated device has none."""

    recovery_action = ""


class UnrecoverableError(Error):
    """A fault of the hardware that no reset would clear. A simulated device has none."""


def createPoptorchError(msg: str) -> Error:
    """Return an Error with this message."""
    return Error(msg)


@contextmanager
def _as_errors(location: str = "") -> Iterator[None]:
    """PopTorch programs catch `Error`, not PopART's exceptions."""
    try:
        yield
    except OutOfMemoryException as error:
        remedy = "To run the model whatever its size, call useIpuModel(True) on its Options."
        raise Error(f"{error}\n{remedy}", "popart_exception", location) from error
    except (popart_exception, poplar_exception, poplar_runtime_error) as error:
        raise Error(str(error), type(error).__name__, location) from error
