"""Every exception that PopART programs catch, including those that only real hardware raises."""

from ipusim.errors import OutOfMemoryError as OutOfMemoryError
from ipusim.errors import OutOfMemoryException as OutOfMemoryException
from ipusim.errors import popart_exception as popart_exception
from ipusim.errors import popart_internal_exception as popart_internal_exception
from ipusim.errors import popart_runtime_error as popart_runtime_error
from ipusim.errors import poplar_application_runtime_error as poplar_application_runtime_error
from ipusim.errors import poplar_exception as poplar_exception
from ipusim.errors import poplar_runtime_error as poplar_runtime_error
from popart.enums import RecoveryAction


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
