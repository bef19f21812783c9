"""A report as one page, with no script and no other file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from ipusim.cost import Estimate
from ipusim.cost.memory import KINDS
from ipusim.devices import SOURCES
from poprep.reports import tables
from poprep.reports.advice import advice_lines
from poprep.reports.figures import Figures
from poprep.reports.markup import document, legend, tag
from poprep.reports.memory_picture import memory_picture
from poprep.reports.pod_picture import pod_picture
from poprep.reports.tables import Table
from poprep.reports.timeline_picture import timeline_picture
from poprep.reports.wording import (
    ACTIVITY_NAMES,
    KIND_NAMES,
    LEFT_OUT,
    counted,
    duration,
    operations,
    printable,
    share,
    size,
)
from poprep_collectives import Grouping

_SHOWN_GROUPINGS = 3


def page(figures: Figures, estimate: Estimate) -> str:
    """Return the HTML of the whole report."""
    title = f"{printable(figures['name']) or 'The program'} on {figures['system']}"
    body = [
        tag("h1", title),
        tag("p", tables.job(figures), class_="remark"),
        tag("div", (_card(*line) for line in tables.headlines(figures)), class_="cards"),
        *(tag("p", note, class_="note") for note in figures["notes"]),
        *(tag("p", line, class_="note advice") for line in advice_lines(figures)),
        _section("Placement", _placement(estimate)),
        _section("Memory", _memory(figures, estimate)),
        _section("Time", _time(figures, estimate)),
        _section("Traffic", _traffic(figures)),
        _section("The model", _model(estimate)),
    ]
    return document(title, body)


def _placement(estimate: Estimate) -> Iterator[Element]:
    placement = estimate.placement
    sent: Counter[Grouping] = Counter()
    for transfer in estimate.traffic:
        if transfer.grouping:
            sent[transfer.grouping] += round(transfer.total)
    yield _remark(
        f"The job occupies {placement.occupied:,} of {counted(placement.system.ipus, 'IPU')}. Each square is an IPU, "
        "with its replica's number, in the colour of that replica's group."
    )
    for grouping, total in sent.most_common(_SHOWN_GROUPINGS):
        stride = f", stride {grouping.stride}" if (grouping.stride or 1) > 1 else ""
        groups = f"{counted(grouping.count, 'group')} of {grouping.size:,} replicas{stride}"
        yield tag("h3", f"Collectives in {groups}: {size(total)}")
        yield pod_picture(placement, grouping)
    if not sent:
        yield pod_picture(placement, Grouping.strided(placement.replicas))


def _memory(figures: Figures, estimate: Estimate) -> Iterator[Element]:
    memory = estimate.memory
    yield _remark("What is alive on each IPU op by op, not to the scale of time. A loop's ops appear once.")
    present = [kind for row, kind in enumerate(KINDS) if any(ipu.live[row].any() for ipu in memory.ipus)]
    yield legend({kind: KIND_NAMES[kind] for kind in present})
    charts = (
        tag("div", [tag("h3", f"IPU {ipu}"), memory_picture(memory, ipu, figures["capacity_bytes"])])
        for ipu in range(len(memory.ipus))
    )
    yield tag("div", charts, class_="columns")
    yield from _table(tables.memory_table(figures))
    yield from _table(tables.stash_table(figures))
    fullest = figures["peak_bytes"].index(max(figures["peak_bytes"]))
    for ipu, details in enumerate(figures["ipus"]):
        largest = tables.largest_table(figures, ipu)
        when = _remark(f"The peak is at {printable(details['peak_at'])}.")
        content = [tag("summary", largest.title), when, _grid(largest)]
        yield tag("details", content, open="") if ipu == fullest else tag("details", content)


def _time(figures: Figures, estimate: Estimate) -> Iterator[Element]:
    timing, pipeline = estimate.timing, figures["pipeline"]
    busy = timing.busy[timing.busiest_ipu]
    text = (
        f"A lower-bound estimate: a run takes {duration(timing.seconds)}. The busiest IPU, number "
        f"{timing.busiest_ipu}, spends {share(busy[timing.bound_by], timing.seconds)} of it on {timing.bound_by}."
    )
    if pipeline:
        text += (
            f" The pipeline takes {pipeline['micro_batches']:,} micro-batches, numbered below, through "
            f"{pipeline['stages']} stages in {pipeline['cycles']:,} cycles. Gaps are idle time."
        )
    yield _remark(text)
    if timing.spans:
        activities = {span.activity for span in timing.spans}
        yield legend({activity: name for activity, name in ACTIVITY_NAMES.items() if activity in activities})
        yield timeline_picture(timing)
    yield from _table(tables.time_table(figures))
    yield from _table(tables.expected_time_table(figures))


def _traffic(figures: Figures) -> Iterator[Element]:
    if not figures["traffic"]:
        yield _remark("Nothing leaves an IPU.")
        return
    yield from _table(tables.link_table(figures))
    transfers = tables.transfer_table(figures, 200)
    yield tag("details", [tag("summary", transfers.title), _grid(transfers)])


def _model(estimate: Estimate) -> Iterator[Element]:
    chip = estimate.placement.system.chip
    links = ", ".join(f"{link} {rate / 1e9:.3g} GB/s" for link, rate in chip.link_rates.items())
    yield _remark(LEFT_OUT)
    yield _remark(
        f"{chip.name}: {chip.tiles:,} tiles of {size(chip.tile_bytes)} at {chip.clock_hz / 1e9:g} GHz, "
        f"{operations(chip.float16_flops)}/s in float16 and {operations(chip.float32_flops)}/s in float32. "
        f"For each IPU, one way: {links}."
    )
    sources = "; ".join(SOURCES[key] for key in chip.sources)
    yield _remark(f"Sources: {sources}." if sources else "These figures come from your description of the system.")


def _section(title: str, content: Iterator[Element]) -> Element:
    return tag("section", [tag("h2", title), *content])


def _card(name: str, value: str, remark: str) -> Element:
    return tag("div", [tag("span", name), tag("strong", value), tag("small", remark)])


def _remark(text: str) -> Element:
    return tag("p", text, class_="remark")


def _table(table: Table) -> list[Element]:
    return [tag("h3", table.title), _grid(table)] if table.rows else []


def _grid(table: Table) -> Element:
    def row(cell: str, texts: list[str]) -> Element:
        return tag("tr", (tag(cell, text, class_="number" * right) for text, right in zip(texts, table.numeric)))

    rows = [row("th", table.headings), *(row("td", texts) for texts in table.rows)]
    return tag("div", [tag("table", rows)], class_="scrolls")
