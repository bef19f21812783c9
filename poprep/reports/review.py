"""What a new session does where Poplar would profile it."""

from __future__ import annotations

import os
from pathlib import Path

from poprep.host.weightless import REQUEST_VARIABLE
from poprep.reports.request import report_and_exit
from poprep.session import SessionCore


def answer_request(core: SessionCore) -> None:
    """If `poprep report` started this process, report on the session and exit."""
    if REQUEST_VARIABLE in os.environ:
        report_and_exit(core, Path(os.environ[REQUEST_VARIABLE]))
