"""Two reports side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from poprep.reports.figures import Figures
from poprep.reports.tables import Table
from poprep.reports.wording import KIND_NAMES, duration, operations, printable, share, size

_Row = tuple[str, float | str | None, Callable[..., str]]
_COUNT = "{:,}".format


def comparison_table(first: Figures, second: Figures, names: Sequence[str] = ()) -> Table:
    """Return a row for each main figure: its value in each report, and the first's ratio to the second's."""
    rows = []
    for (label, a, spell), (_, b, _) in zip(_rows(first), _rows(second)):
        if a or b:
            ratio = f"{a / b:.2f}" if isinstance(a, int | float) and isinstance(b, int | float) and b else ""
            rows.append([label, *("-" if value is None else spell(value) for value in (a, b)), ratio])
    names = [printable(name) or "the program" for name in names or (first["name"], second["name"])]
    return Table(f"A is {names[0]}\nB is {names[1]}\n", ["one replica, in one run", ">A", ">B", ">A / B"], rows)


def _rows(figures: Figures) -> Iterator[_Row]:
    """A report.json from release 0.1.0 has no expected time."""
    peaks = figures["peak_bytes"]
    yield "system", figures["system"], printable
    yield "replicas", figures["replicas"], _COUNT
    yield "IPUs in a replica", figures["ipus_per_replica"], _COUNT
    yield "micro-batches", figures["batches"] * figures["accumulation"], _COUNT
    yield "fits", "yes" if figures["fits"] else "no", str
    yield "highest peak", max(peaks), size
    for kind, name in KIND_NAMES.items():
        yield f"  {name}", figures["ipus"][peaks.index(max(peaks))]["peak_by_kind"][kind], size
    yield "variables on chip", figures["variable_bytes"], size
    yield "in streaming memory", figures["remote_bytes"], size
    for link in ("ipu-link", "gw-link", "host", "streaming memory"):
        yield f"{link} traffic", figures["link_bytes"].get(link, 0), size
    yield "FLOPs", sum(figures["flops"]), operations
    yield "step time, expected", figures.get("expected_step_seconds"), duration
    yield "step time, lower bound", figures["step_seconds"], duration
    yield "bound by", figures["bound_by"], printable
    yield "idle share", figures["idle_share"] if figures["idle_share"] > 1e-6 else 0, share
