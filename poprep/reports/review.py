"""What a new session does where Poplar would profile it: write reports, and check that the program fits."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter
from pathlib import Path

from ipusim.devices import ARCHITECTURES
from ipusim.errors import OutOfMemoryError, OutOfMemoryException, popart_exception
from ipusim.ops.transfer import IpuCopy
from ipusim.program import Program
from poprep.host.weightless import REQUEST_VARIABLE
from poprep.reports.fitting import find_excess
from poprep.reports.reports import Report, report_on_core
from poprep.reports.request import report_and_exit
from poprep.session import SessionCore
from poprep_collectives.settings import REPORT, REPORT_SYSTEM

_log = logging.getLogger("popart.session")
_written: Counter[Path] = Counter()


def answer_request(core: SessionCore) -> None:
    """If `poprep report` started this process, report on the session and exit."""
    if REQUEST_VARIABLE in os.environ:
        report_and_exit(core, Path(os.environ[REQUEST_VARIABLE]))


def review(core: SessionCore, name: str, is_hardware: bool, folder: str | None = None) -> None:
    """Write a report to `folder` and POPREP_REPORT. On hardware, then refuse a program that certainly cannot fit."""
    roots = filter(None, [REPORT.text, folder if folder != "" else "."])
    own = re.sub(r"[/\\\0]|^\.+$", "_", name) or "session"  # A session's name is one folder, whatever it holds.
    pages = _write_reports(core, list(dict.fromkeys(Path(root).expanduser().absolute() / own for root in roots)))
    if is_hardware and (excess := find_excess(core.program, ARCHITECTURES[core.traits.architecture])):
        if excess.is_certain:
            raise OutOfMemoryException(OutOfMemoryError(excess.message, str(usual_report(core)), "".join(pages[:1])))
        _log.warning(excess.message)


def usual_report(core: SessionCore) -> Report:
    """Return the report for the system that POPREP_REPORT_SYSTEM names, or else for the session's own."""
    return report_on_core(core, REPORT_SYSTEM.text or None, core.traits.name)


def check_placement(program: Program, ipus: int) -> None:
    """Refuse an op that is placed beyond the IPUs of its replica."""
    if outside := [x for entry in program.entries.values() for x in entry.region.walk() if (x.site.ipu or 0) >= ipus]:
        # Transfers only follow the op that the user placed.
        op = max(outside, key=lambda x: (x.site.ipu, bool(x.inputs) and not isinstance(x.op, IpuCopy)))
        inputs, outputs = (", ".join(slot.name for slot in slots) for slots in (op.inputs, op.outputs))
        raise popart_exception(
            f"Op({op.site.name or op.op.name}, inputs=[{inputs}], outputs=[{outputs}]) has been assigned to an invalid "
            f"virtual graph {op.site.ipu}: each replica has {ipus} IPUs, numbered from 0. Ask for a device with "
            f"{(op.site.ipu or 0) + 1} IPUs for each replica."
        )


def _write_reports(core: SessionCore, folders: list[Path]) -> list[str]:
    """Return the pages' paths. Every rank has the same report, so the session's first rank writes it."""
    if not folders or core.distribution.layout.rank:
        return []
    report, pages = usual_report(core), []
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
