"""The installed version."""

from importlib.metadata import version

POPREP_VERSION = version("poprep")
