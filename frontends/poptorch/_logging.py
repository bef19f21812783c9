"""PopTorch's log, which goes to standard error."""

from __future__ import annotations

import functools
import logging
import sys

from poprep_collectives.settings import POPTORCH_LOG_LEVEL

_LEVELS = {
    "TRACE": 5,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL + 1,
}

logger = logging.getLogger("poptorch::python")


class _Handler(logging.Handler):
    """Looks up `sys.stderr` for each record, because notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"[poptorch:python] [{record.levelname.lower()}] {record.getMessage()}", file=sys.stderr)


def setLogLevel(level: str | int) -> None:
    """Set how much PopTorch logs: "TRACE", "DEBUG", "INFO", "WARN", "ERR" or "OFF", or 0 to 4 for the first five."""
    if isinstance(level, int):
        if not 0 <= level <= 4:
            raise ValueError(f"Invalid log level integer {level}. Use 0 (TRACE) to 4 (ERR).")
        level = list(_LEVELS)[level]
    if level.upper() not in _LEVELS:
        *others, last = sorted(_LEVELS)
        raise ValueError(f"Unknown log level: {level}. Valid values are {', '.join(others)} and {last}")
    logger.setLevel(_LEVELS[level.upper()])


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged it before."""
    logger.warning(message)


logger.addHandler(_Handler())
setLogLevel(POPTORCH_LOG_LEVEL.text)
