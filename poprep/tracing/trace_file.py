"""A trace in the HDF5 container. The manual's page on formats describes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ipusim.errors import popart_exception
from ipusim.site import Site
from poprep.files.atomic import FileName
from poprep.files.container import Container, writing
from poprep.files.dtypes import dtype_name, named_dtype
from poprep.tracing.findings import Finding
from poprep.tracing.points import Point
from poprep.tracing.record import Record

_ARRAYS = ("digests", "statistics", "values")
_SITE_FIELDS = ("name", "source", "part", "module", "calls")


def write_trace(path: FileName, records: Sequence[Record], findings: Sequence[Finding]) -> None:
    with writing(path, "trace") as writer:
        programs: dict[int, str] = {}
        runs = []
        for record in records:
            if id(record.points) not in programs:
                points = [_plain(point) | {"dtype": dtype_name(point.dtype)} for point in record.points]
                programs[id(record.points)] = writer.add_json(f"points/{len(programs)}", points)
            arrays = {name: array for name in _ARRAYS if (array := getattr(record, name)) is not None}
            paths = {name: writer.add(f"runs/{record.run}/{name}", array) for name, array in arrays.items()}
            runs.append({"run": record.run, "points": programs[id(record.points)], **paths})
        writer.contents |= {"runs": runs, "findings": list(map(_plain, findings))}


def read_trace(path: FileName) -> tuple[list[Record], list[Finding]]:
    with Container(path, "trace") as file, file.parsing():
        runs = file.manifest["runs"]
        programs = {x: list(map(_point, file.read_json(x))) for x in {run["points"] for run in runs}}
        records = [
            Record(run["run"], programs[run["points"]], *(file.read(run[x]) if x in run else None for x in _ARRAYS))  # type: ignore[arg-type]
            for run in runs
        ]
        return records, [_restored(Finding, x, replicas=tuple(x["replicas"])) for x in file.manifest["findings"]]


def is_trace(path: FileName) -> bool:
    """Tell whether the file is a sound trace."""
    try:
        with Container(path, "trace"):
            return True
    except popart_exception:
        return False


def _plain(item: Point | Finding) -> dict[str, Any]:
    return vars(item) | {"site": {key: value for key, value in asdict(item.site).items() if key in _SITE_FIELDS}}


def _restored(kind: Any, fields: dict[str, Any], **converted: Any) -> Any:
    site = fields["site"] | {"calls": tuple(fields["site"]["calls"])}
    return kind(**fields | converted | {"site": Site(**site)})


def _point(fields: dict[str, Any]) -> Point:
    loops = list(map(tuple, fields["loops"]))
    return _restored(Point, fields, dtype=named_dtype(fields["dtype"]), shape=tuple(fields["shape"]), loops=loops)
