"""The release of PopART whose API this package has."""

import hashlib

import poprep

__version__ = f"3.4.0+poprep.{poprep.__version__}"


def versionNumber() -> tuple[int, int, int]:
    return 3, 4, 0


def versionString() -> str:
    return __version__


def packageHash() -> str:
    return hashlib.sha256(__version__.encode()).hexdigest()[:10]
