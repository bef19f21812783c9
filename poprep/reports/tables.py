"""The tables of a report, for the terminal and the page alike."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass
from typing import get_args

from ipusim.cost.rates import FIXED
from ipusim.cost.timing import WAITING
from ipusim.devices import Link
from poprep.reports.figures import Figures
from poprep.reports.wording import KIND_NAMES, counted, duration, operations, printable, share, size

_LONGEST_NAME = 60
_TIME_ORDER = ("compute", "tile memory", "products", "exchange", "other ops", FIXED, *get_args(Link), WAITING)


@dataclass(frozen=True)
class Table:
    """Rows of text under a title."""

    title: str
    columns: list[str]
    """One that starts with ">" holds numbers."""
    rows: list[list[str]]

    @property
    def headings(self) -> list[str]:
        """The columns' names."""
        return [column.removeprefix(">") for column in self.columns]

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it is aligned to the right."""
        return [column.startswith(">") for column in self.columns]


def job(figures: Figures) -> str:
    """Describe the job's replicas, ranks and micro-batches in a phrase."""
    parts = [f"{counted(figures['replicas'], 'replica')} of {counted(figures['ipus_per_replica'], 'IPU')}"]
    parts.append(counted(figures["ranks"], "rank"))
    if figures["batches"] * figures["accumulation"] > 1:
        parts.append(f"{figures['batches']:,} x {figures['accumulation']:,} micro-batches in a run")
    return ", ".join(parts)


def headlines(figures: Figures) -> list[tuple[str, str, str]]:
    """Return the main figures, each as a label, a value and a remark."""
    peak, capacity, pipeline = max(figures["peak_bytes"]), figures["capacity_bytes"], figures["pipeline"]
    ramp = pipeline and f"{pipeline['stages']} stages fill and drain in {share(pipeline['ramp_share'])} of the cycles"
    remote = sorted(figures.get("remote_by_kind", {}).items(), key=lambda entry: -entry[1])
    held = ", ".join(f"{KIND_NAMES[kind]} {size(count)}" for kind, count in remote if count)
    expected = figures.get("expected_step_seconds")  # A report.json from release 0.1.0 has none.
    return [
        ("Peak on an IPU", size(peak), f"{share(peak, capacity)} of {size(capacity)}"),
        ("Variables on chip", size(figures["variable_bytes"]), "in one replica"),
        (
            "Streaming memory",
            size(figures["remote_bytes"]),
            f"held by one replica: {held}" if held else "held by one replica",
        ),
        ("Collectives", size(figures["collective_bytes"]), "sent by one replica in a run"),
        ("Expected step", duration(expected) if expected else "-", "calibrated estimate for one run"),
        ("Step time", duration(figures["step_seconds"]), f"lower-bound estimate, bound by {figures['bound_by']}"),
        ("Idle share", share(figures["idle_share"]), ramp or "of the IPUs' time"),
    ]


def memory_table(figures: Figures) -> Table:
    """Return each IPU's peak, by kind of tensor."""
    kinds = [kind for kind in KIND_NAMES if any(ipu["peak_by_kind"][kind] for ipu in figures["ipus"])]
    rows = [
        [str(index), size(peak), share(peak, figures["capacity_bytes"]), *(size(ipu["peak_by_kind"][k]) for k in kinds)]
        for index, (ipu, peak) in enumerate(zip(figures["ipus"], figures["peak_bytes"]))
    ]
    return Table("Memory at the peak", [">IPU", ">peak", ">full", *(f">{KIND_NAMES[kind]}" for kind in kinds)], rows)


def largest_table(figures: Figures, ipu: int) -> Table:
    """Return the largest tensors that are alive at an IPU's peak."""
    rows = [
        [_short(x["name"]), KIND_NAMES[x["kind"]], x["type"], size(x["bytes"]), _line(x["source"])]
        for x in figures["ipus"][ipu]["largest"]
    ]
    return Table(f"Largest tensors at the peak of IPU {ipu}", ["tensor", "kind", "type", ">bytes", "source"], rows)


def stash_table(figures: Figures) -> Table:
    """Return the bytes that each pipeline stage stashes."""
    groups = defaultdict(list)
    for stash in figures["stashes"]:
        groups[stash["stage"], stash["ipu"] or 0, stash["entries"]].append(stash["bytes"])
    rows = [[*map(str, key), str(len(sizes)), size(sum(sizes))] for key, sizes in sorted(groups.items())]
    return Table("Pipeline stashes", [">stage", ">IPU", ">entries", ">tensors", ">bytes"], rows)


def link_table(figures: Figures) -> Table:
    """Return the traffic by link and operation."""
    totals: dict[tuple[str, str], int] = defaultdict(int)
    for transfer in figures["traffic"]:
        for link, sent in transfer["link_bytes"].items():
            totals[link, "IPU copies" if transfer["category"] == "copy" else transfer["operation"]] += sent
    rows = [[*key, size(total)] for key, total in sorted(totals.items(), key=lambda item: -item[1])]
    return Table("Traffic of one replica in a run, by link", ["link", "operation", ">bytes"], rows)


def transfer_table(figures: Figures, limit: int) -> Table:
    """Return the `limit` largest transfers."""
    transfers = figures["traffic"]
    rows = [
        [
            transfer["operation"],
            _short(transfer["name"]),
            str(transfer["ipu"]),
            str(transfer["group_size"] or ""),
            f"{transfer['times']:,}",
            size(transfer["bytes"]),
            " + ".join(transfer["link_bytes"]),
        ]
        for transfer in transfers[:limit]
    ]
    title = "Transfers" if len(transfers) <= limit else f"The {limit} largest of {len(transfers):,} transfers"
    return Table(title, ["operation", "tensor", ">IPU", ">group", ">times", ">bytes", "link"], rows)


def time_table(figures: Figures) -> Table:
    """Return each IPU's FLOPs, and the lower bound's time by what limits it."""
    names, times = _times([ipu["seconds"] for ipu in figures["ipus"]])
    rows = [[str(ipu), operations(flops), *row] for ipu, (flops, row) in enumerate(zip(figures["flops"], times))]
    return Table("Work in a run, and its time at peak rates", [">IPU", ">FLOPs", *names], rows)


def expected_time_table(figures: Figures) -> Table:
    """Return each IPU's expected time, by what it goes on."""
    names, times = _times([ipu["expected_seconds"] for ipu in figures["ipus"] if "expected_seconds" in ipu])
    return Table("Expected time in a run", [">IPU", *names], [[str(ipu), *row] for ipu, row in enumerate(times)])


def _times(spent: list[dict[str, float]]) -> tuple[list[str], list[list[str]]]:
    names = sorted({name for ipu in spent for name in ipu}, key=_TIME_ORDER.index)
    return [f">{name}" for name in names], [[duration(ipu.get(name, 0)) for name in names] for ipu in spent]


def _short(name: str) -> str:
    """Drop the outermost scopes of a long name."""
    while len(name) > _LONGEST_NAME and "/" in name.removeprefix(".../"):
        name = ".../" + name.removeprefix(".../").partition("/")[2]
    return printable(name)


def _line(source: str) -> str:
    return printable(os.path.basename(source))
