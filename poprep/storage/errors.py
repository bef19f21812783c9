"""The error for a damaged file, and raising errors on every rank. `poprep.files` defines both."""

from poprep.files import DamagedFileError, jointly

__all__ = ["DamagedFileError", "jointly"]
