"""Every exception that PopART programs catch, including those that only real hardware raises."""

from __future__ import annotations

from ipusim.errors import (
    OutOfMemoryError,
    OutOfMemoryException,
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
