"""The files that `poprep report` reads, and those that it is asked to write."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from ipusim.devices import System, describe_system
from ipusim.errors import popart_exception
from poprep.files.atomic import local_path, writable_path
from poprep.reports.comparison import comparison_table
from poprep.reports.figures import Figures
from poprep.reports.reports import Report
from poprep.reports.request import FIGURES_FILE, Outputs, write_outputs
from poprep.reports.text import as_text


def output_paths(wanted: Mapping[str, str | None]) -> Outputs:
    """Check the paths before any work is done, and make them absolute, because a program may change its folder."""
    paths = {form: writable_path(path).absolute() for form, path in wanted.items() if path}
    for form, path in paths.items():
        if path.is_dir() or not path.parent.is_dir():
            raise popart_exception(f"Cannot write '{wanted[form]}'. Give --{form} a file in a folder that exists.")
    return {form: str(path) for form, path in paths.items()}


def figures_of_file(file: str, system: System | None, outputs: Outputs) -> Figures:
    """Return the figures of a saved executable or report, or of the one that a folder holds."""
    from poprep.files.container import Container
    from poprep.session.executable_file import EXECUTABLE_NAME, located, read_program

    path = local_path(file)
    if (path / FIGURES_FILE).is_file() and not (path / EXECUTABLE_NAME).exists():
        path /= FIGURES_FILE
    if _is_json(path):
        return _read_figures(path, system, outputs)
    program = read_program(file)
    with Container(located(file, EXECUTABLE_NAME), "executable") as container:
        metadata = container.manifest["metadata"] or {}
    version, front_end = metadata.get("ipu_version", 2), metadata.get("front_end", "popart")
    report = Report(program, system, name=file, architecture=f"ipu{version}", front_end=front_end)
    write_outputs(report, outputs)
    return report.to_dict()


def _is_json(path: Path) -> bool:
    """Look past a byte order mark. The reader of executables words the error for a file that cannot be opened."""
    try:
        with path.open("rb") as stream:
            return b"{" in stream.read(8)
    except OSError:
        return False


def _read_figures(path: Path, system: System | None, outputs: Outputs) -> Figures:
    try:
        figures: Figures = json.loads(path.read_bytes())
        as_text(figures), comparison_table(figures, figures)  # They read every field that the command will show.
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise popart_exception(
            f"'{path}' is not a whole report ({type(error).__name__}: {error}). Save one with `poprep report --json` "
            "or Report.to_json."
        ) from None
    remedy = "Report on the program or its executable again."
    if outputs:
        raise popart_exception(f"'{path}' holds figures alone, and --{min(outputs)} needs the whole schedule. {remedy}")
    if system and system.name != figures["system"]:
        raise popart_exception(f"'{path}' is a report for {figures['system']}, not for {system.name}. {remedy}")
    if system and figures.get("system_description") not in (None, describe_system(system)):
        raise popart_exception(f"'{path}' is a report for a {system.name} with other figures. {remedy}")
    return figures
