"""Every exception that PopART programs catch, including those that only real hardware raises."""

from __future__ import annotations

from ipusim.errors import (
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    poplar_exception,
    poplar_runtime_error,
)
from popart.enums import RecoveryAction

__all__ = [
    "OutOfMemoryError",
    "OutOfMemoryException",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "poplar_application_runtime_error",
    "poplar_exception",
    "poplar_recoverable_runtime_error",
    "poplar_runtime_error",
    "poplar_system_runtime_error",
    "poplar_unknown_runtime_error",
    "poplar_unrecoverable_runtime_error",
    "poplibs_exception",
]


class poplibs_exception(Exception):
    """A fault that PopLibs would report."""


class poplar_system_runtime_error(poplar_runtime_error):
    """A fault of the hardware."""


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    """A fault of the hardware that `recoveryAction` would clear."""

    recoveryAction: RecoveryAction


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    """A fault of the hardware that no reset would clear."""


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    """A fault of the hardware that a reset may or may not clear."""


class OutOfMemoryError:
    """The outcome of fitting a program into a device's memory. With no message, it fitted."""

    def __init__(self, message: str = "", summary: str = "", profile_path: str = "") -> None:
        self._message, self._summary, self._profile_path = message, summary, profile_path

    def isSuccessful(self) -> bool:
        """Tell whether the program fitted."""
        return not self._message

    def getSummaryReport(self) -> str:
        """Return the text report of the program's memory."""
        return self._summary

    def getProfilePath(self) -> str:
        """Return the path of the HTML report, or "" if none was asked for."""
        return self._profile_path

    def __repr__(self) -> str:
        return self._message

    __str__ = __repr__


class OutOfMemoryException(popart_exception):
    """Raised by `prepareDevice` for a program that certainly does not fit in an IPU's memory."""

    def __init__(self, e: OutOfMemoryError) -> None:
        super().__init__(e)
        self.error = e

    def getSummaryReport(self) -> str:
        """Return the text report of the program's memory."""
        return self.error.getSummaryReport()

    def getProfilePath(self) -> str:
        """Return the path of the HTML report, or "" if none was asked for."""
        return self.error.getProfilePath()
