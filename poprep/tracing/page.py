"""A trace as one page, with no script and no other file: a row for each layer, and a column for each replica."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from xml.etree.ElementTree import Element

import numpy as np

from ipusim.engine.rows import Sharing
from poprep.reports.markup import document, tag
from poprep.reports.wording import counted, printable
from poprep.tracing.comparison import Pairing
from poprep.tracing.findings import Finding
from poprep.tracing.matching import Mismatch
from poprep.tracing.points import VARIABLE, Place, Point, spelled
from poprep.tracing.record import Record

_MOST_ROWS, _MOST_COLUMNS = 1000, 1024
_SAME, _DIFFERS, _ABSENT, _NAN = "#4db89a", "#e2603f", "#8884", "#b0179c"
_PARTS = {"forward": "Forward pass", "backward": "Backward pass", "update": "Weight update"}
_STYLE = """
.grid { width: 100%; table-layout: fixed; }
.grid td, .grid th { padding: 1px 12px 1px 0; border: 0; }
.grid td { overflow: hidden; white-space: nowrap; text-overflow: ellipsis; }
.grid th[colspan] { padding-top: 14px; color: var(--ink); font-weight: 600; }
.grid svg { height: 15px; shape-rendering: crispEdges; }
.grid .line { color: var(--soft); }
.grid .blamed td { color: var(--alarm); font-weight: 600; }
.axis { display: flex; justify-content: space-between; }
pre.note { white-space: pre-wrap; font-size: 12px; }
"""


def groups_page(records: list[Record], findings: list[Finding]) -> str:
    """Show which replicas are equal, in the run of the first finding or else in the first."""
    record = next((x for x in records if findings and x.run == findings[0].run), records[0])
    keys = {_colour(0): "Within a row, replicas of one colour hold equal values", _NAN: "holds a NaN"}
    return _page(record, None, list(findings), keys, "There are no findings.")


def differences_page(pairings: list[Pairing]) -> str:
    """Show where the second trace differs, in the run of the first difference or else in the first."""
    pairing = next((x for x in pairings if x.first_difference()), pairings[0])
    keys = {_SAME: "agrees", _DIFFERS: "differs", _ABSENT: "is not in both traces, or cannot be compared"}
    return _page(
        pairing.records[1], pairing, list(filter(None, [pairing.first_difference()])), keys, "The traces agree."
    )


def _page(record: Record, pairing: Pairing | None, places: list[Place], keys: dict[str, str], calm: str) -> str:
    micro_batch = places[0].micro_batch if places else 1
    title = f"Run {record.run}, micro-batch {micro_batch}, on {counted(record.replicas, 'replica')}"
    legend = (tag("span", [tag("i", style=f"color:{x}"), tag("span", text)], class_="key") for x, text in keys.items())
    body = [
        tag("h1", title),
        *([tag("pre", str(x), class_="note") for x in places] or [tag("p", calm, class_="note advice")]),
        tag("p", legend, class_="legend"),
        *_grid(record, micro_batch, pairing, places),
    ]
    return document(title, body, _STYLE)


def _grid(record: Record, micro_batch: int, pairing: Pairing | None, places: list[Place]) -> Iterator[Element]:
    columns = min(record.replicas, _MOST_COLUMNS)
    strips: dict[tuple[str, ...], str] = {}
    axis = tag("div", [tag("span", "replica 0"), tag("span", str(columns - 1))], class_="axis")
    widths = tag("colgroup", [tag("col", style=f"width:{x}%") for x in (25, 16, 45, 14)])
    rows = [widths, tag("tr", [tag("th", "Layer"), tag("th", "Line"), tag("th", [axis]), tag("th", "")])]
    shown, part = list(_layers(record, micro_batch, pairing, {x.site for x in places})), None
    for number, iteration, colours, remark in shown[:_MOST_ROWS]:
        point = record.points[number]
        if point.site.part != part:
            rows.append(tag("tr", [tag("th", _PARTS[part := point.site.part], colspan=4)]))
        strip = strips.setdefault(tuple(colours[:columns]), f"strip{len(strips)}")
        picture = tag("svg", [tag("use", href=f"#{strip}")], viewBox=f"0 0 {columns} 1", preserveAspectRatio="none")
        mean, _, least, greatest = record.sample(number).statistics[0, iteration]
        hint = printable(f"{point.site.describe(point.op)}: {point.code}")
        cells = [
            tag("td", _label(point), title=hint),
            tag("td", printable(point.site.source.rpartition("/")[2]), title=hint, class_="line"),
            tag("td", [picture], title=f"Replica 0: mean {mean:.4g}, from {least:.4g} to {greatest:.4g}"),
            tag("td", remark, title=remark, class_="line"),
        ]
        rows.append(tag("tr", cells, class_="blamed" * any(x.site == point.site for x in places)))
    yield tag("svg", [tag("defs", [tag("g", _boxes(x), id=name) for x, name in strips.items()])], height=0)
    yield tag("table", rows, class_="grid")
    if len(shown) > _MOST_ROWS or columns < record.replicas:
        limits = (
            f"The page shows at most {_MOST_ROWS:,} rows and {_MOST_COLUMNS:,} replicas. `only` chooses other rows."
        )
        yield tag("p", limits, class_="remark")


def _layers(
    record: Record, micro_batch: int, pairing: Pairing | None, blamed: set[object]
) -> Iterator[tuple[int, int, list[str], str]]:
    """Of neighbouring points of one layer that look alike, yield the last."""
    rows = []
    for number, point in enumerate(record.points):
        iteration = next((x for x in range(point.recorded) if record.micro_batch(point.time(x)) >= micro_batch), None)
        is_users = bool(point.site.source or point.site.name) and point.op != VARIABLE
        if iteration is not None and (is_users or point.result or point.site in blamed):
            look = _differences(pairing, number, iteration) if pairing else _groups(record, number, iteration)
            rows.append((number, iteration, *look))

    def layer(row: tuple[int, int, list[str], str]) -> object:
        site = record.points[row[0]].site
        return (
            site.part,
            record.points[row[0]].variable or site.module or site.source,
            site.calls[-1:],
            site in blamed,
            row[2],
        )

    return (list(alike)[-1] for _, alike in groupby(rows, layer))


def _groups(record: Record, number: int, iteration: int) -> tuple[list[str], str]:
    sample = record.sample(number)
    digests, has_nan = sample.digests[:, iteration], np.isnan(sample.statistics[:, iteration, 2])
    sharing = Sharing.of(digests)
    colours = [
        _NAN if nan else _colour(row) if ran else _ABSENT for row, ran, nan in zip(sharing.row_of, digests, has_nan)
    ]
    remark = "all equal" if sharing.count == 1 else "all differ" if sharing.count == len(digests) else None
    return (
        colours,
        f"NaN on {spelled(np.flatnonzero(has_nan))}" if has_nan.any() else remark or f"{sharing.count} groups",
    )


def _differences(pairing: Pairing, number: int, iteration: int) -> tuple[list[str], str]:
    replicas = pairing.records[1].replicas
    verdict = pairing.verdict(1, number, iteration) if number in pairing.partners[1] else "unknown"
    if not isinstance(verdict, Mismatch):
        return [_SAME if verdict == "agree" else _ABSENT] * replicas, ""
    colours = np.where(np.isin(np.arange(replicas), verdict.replicas), _DIFFERS, _SAME)
    return colours.tolist(), spelled(verdict.replicas)


def _label(point: Point) -> str:
    return printable(point.variable or point.site.name or point.op)


def _colour(group: int) -> str:
    """Steps of the golden angle keep neighbouring groups apart."""
    return f"hsl({(210 + 137.508 * group) % 360:.1f} 55% {58 + group % 3 * 7}%)"


def _boxes(colours: tuple[str, ...]) -> Iterator[Element]:
    start = 0
    for colour, run in groupby(colours):
        yield tag("rect", x=start, width=(width := len(list(run))), height=1, fill=colour)
        start += width
