"""Exceptions, under the names that PopART programs catch."""


class popart_exception(Exception):
    """A model, option or call that cannot work."""


class popart_internal_exception(popart_exception):
    """A fault in poprep itself."""


class popart_runtime_error(popart_exception):
    """A fault on the host side of a running session."""


class poplar_exception(Exception):
    """A fault that Poplar would report."""


class poplar_runtime_error(poplar_exception):
    """A fault while a device program runs."""


class poplar_application_runtime_error(poplar_runtime_error):
    """A fault that the running program caused, such as an abort or a floating-point trap."""


class RowFault(poplar_application_runtime_error):
    """A kernel's fault in one row of its inputs. The engine turns the row into a replica for the message."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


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
