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
