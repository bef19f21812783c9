"""What preparing a session does where Poplar would profile it: write reports, and check that the program fits.

The reporting modules are imported only when a session needs them.
"""

from __future__ import annotations

import json
import logging
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from ipusim.errors import popart_exception, poplar_exception
from popart.devices import DeviceInfo
from popart.enums import DeviceType
from popart.exceptions import OutOfMemoryError, OutOfMemoryException
from popart.options import SessionOptions
from poprep.session import Session, core_of

_log = logging.getLogger("popart.session")

_SWITCHES = ("autoReport.all", "autoReport.outputGraphProfile", "autoReport.outputExecutionProfile")
_written: Counter[Path] = Counter()


def review_program(session: Session, options: SessionOptions, device: DeviceInfo, name: str) -> None:
    """Write the reports that were asked for. On hardware, then refuse a program that certainly cannot fit."""
    core = core_of(session)
    pages = _write_reports(session, _report_folders(options, name))
    if device.type not in (DeviceType.Ipu, DeviceType.OfflineIpu):
        return
    from ipusim.devices import ARCHITECTURES
    from poprep.reports.fitting import find_excess

    excess = find_excess(core.program, ARCHITECTURES[device.ipuVersion])
    if excess and excess.is_certain:
        raise OutOfMemoryException(OutOfMemoryError(excess.message, summary_report(session), "".join(pages[:1])))
    if excess:
        _log.warning(excess.message)


def summary_report(session: Session) -> str:
    """Return the session's report as a table."""
    return str(_report(session))


def _report(session: Session) -> Any:
    from poprep.reports import report

    return report(session, os.environ.get("POPREP_REPORT_SYSTEM", "").strip() or None)


def _report_folders(options: SessionOptions, name: str) -> list[Path]:
    engine = {**options.engineOptions, **_environment_engine_options()}
    roots = [folder] if (folder := os.environ.get("POPREP_REPORT", "").strip()) else []
    if any(str(engine.get(switch)).strip().lower() == "true" for switch in _SWITCHES):
        roots.append(str(engine.get("autoReport.directory", ".")))
    # A session's name is one folder, whatever it holds.
    folder = re.sub(r"[/\\\0]|^\.+$", "_", name) or "session"
    return list(dict.fromkeys(Path(root).expanduser().absolute() / folder for root in roots))


def _environment_engine_options() -> dict[str, Any]:
    text = os.environ.get("POPLAR_ENGINE_OPTIONS", "").strip() or "{}"
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise poplar_exception(
            f'POPLAR_ENGINE_OPTIONS must be a JSON object such as {{"autoReport.all": "true"}}, but it is {text!r}: '
            f"{error}"
        ) from None


def _write_reports(session: Session, folders: list[Path]) -> list[str]:
    """Return the pages' paths. Every rank has the same report, so the session's first rank writes it."""
    if not folders or core_of(session).distribution.layout.rank:
        return []
    report, pages = _report(session), []
    for folder in folders:
        _written[folder] += 1
        if _written[folder] > 1:  # Sessions often share the default name.
            folder = folder.with_name(f"{folder.name}-{_written[folder]}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise popart_exception(
                f"Cannot make the folder '{folder}' for a report: {error.strerror}. Point POPREP_REPORT or "
                "autoReport.directory at a folder that can be written to."
            ) from None
        report.to_json(folder / "report.json")
        pages.append(str(report.to_html(folder / "report.html")))
        _log.info(f"Wrote the report {pages[-1]}")
    return pages
