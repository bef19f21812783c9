"""PopART's loggers. They are the standard library's `popart` logger and its children."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
import time
from pathlib import Path

from ipusim.errors import popart_exception
from poprep_collectives import settings

TRACE = 5
_LEVELS = {
    "TRACE": TRACE,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "WARNING": logging.WARNING,
    "ERR": logging.ERROR,
    "ERROR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}
_DEFAULT_PATTERN = "%Y-%m-%dT%T.%f %n %P %L: %v"

_root = logging.getLogger("popart")


class Logger:
    """One of PopART's loggers. `Logger("session")` wraps `logging.getLogger("popart.session")`."""

    def __init__(self, name: str = "all") -> None:
        self._logger = _root if name == "all" else _root.getChild(name)

    def setLevel(self, level: str, /) -> None:
        """Set this logger and those below it to TRACE, DEBUG, INFO, WARN, ERR, CRITICAL or OFF."""
        number = _LEVELS.get(level.strip().upper())
        if number is None:
            raise popart_exception(f"Unknown log level '{level}'. Use one of {', '.join(_LEVELS)}.")
        self._logger.setLevel(number)
        for name in list(_root.manager.loggerDict):
            if name.startswith(f"{self._logger.name}."):
                logging.getLogger(name).setLevel(logging.NOTSET)

    def debug(self, message: str, /) -> None:
        """Log a message at level DEBUG."""
        self._logger.debug(message)

    def info(self, message: str, /) -> None:
        """Log a message at level INFO."""
        self._logger.info(message)

    def warn(self, message: str, /) -> None:
        """Log a message at level WARN."""
        self._logger.warning(message)

    def error(self, message: str, /) -> None:
        """Log a message at level ERR."""
        self._logger.error(message)

    def critical(self, message: str, /) -> None:
        """Log a message at level CRITICAL."""
        self._logger.critical(message)


def getLogger(name: str = "all") -> Logger:
    """Return the logger of one part of PopART, such as "session", or by default that of all parts."""
    return Logger(name)


class _Console(logging.Handler):
    """Writes to whatever `sys.stdout` or `sys.stderr` is now, unless the program's own root handler does."""

    def __init__(self, stream_name: str) -> None:
        super().__init__()
        self._stream_name = stream_name

    def emit(self, record: logging.LogRecord) -> None:
        stream = getattr(sys, self._stream_name)
        if not any(getattr(handler, "stream", None) is stream for handler in logging.root.handlers):
            print(self.format(record), file=stream, flush=True)


class _Pattern(logging.Formatter):
    """POPART_LOG_FORMAT is a pattern of the spdlog library: `strftime` with a few more flags."""

    def __init__(self, pattern: str) -> None:
        super().__init__()
        self._pattern = pattern

    def format(self, record: logging.LogRecord) -> str:
        flags = {
            "%v": record.getMessage(),
            "%n": record.name.replace(".", ":"),
            "%l": record.levelname.lower(),
            "%L": record.levelname[0],
            "%P": str(record.process),
            "%t": str(record.thread),
            "%e": f"{int(record.created % 1 * 1e3):03}",
            "%f": f"{int(record.created % 1 * 1e6):06}",
        }
        when = time.localtime(record.created)
        return re.sub(
            "%.", lambda flag: flags[flag[0]] if flag[0] in flags else time.strftime(flag[0], when), self._pattern
        )


def _configure_from_environment() -> None:
    destination = settings.POPART_LOG_DEST.text
    console = destination in ("stdout", "stderr")
    try:
        handler = _Console(destination) if console else logging.FileHandler(destination, encoding="utf-8")
    except OSError as error:
        raise popart_exception(f"POPART_LOG_DEST must be stdout, stderr or a file to write: {error}") from None
    handler.setFormatter(_Pattern(os.environ.get(settings.POPART_LOG_FORMAT.name) or _DEFAULT_PATTERN))
    _root.addHandler(handler)
    Logger().setLevel(settings.POPART_LOG_LEVEL.text)
    if path := settings.POPART_LOG_CONFIG.text:
        try:
            levels = dict(json.loads(Path(path).read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise popart_exception(
                f'POPART_LOG_CONFIG must name a JSON file like {{"session": "INFO"}}, but {path} gave: {error}'
            ) from None
        for name, level in levels.items():
            Logger(name).setLevel(str(level))


_configure_from_environment()
