"""The release of PopART whose API this package has."""

import hashlib

import poprep

__version__ = f"3.4.0+poprep.{poprep.__version__}"


def versionNumber() -> tuple[int, int, int]:
    """Return the release of PopART whose API this is, as (major, minor, point)."""
    return 3, 4, 0


def versionString() -> str:
    """Return PopART's release, followed by "+poprep." and poprep's own."""
    return __version__


def packageHash() -> str:
    """Return ten hexadecimal digits that identify `versionString()`."""
    return hashlib.sha256(__version__.encode()).hexdigest()[:10]
