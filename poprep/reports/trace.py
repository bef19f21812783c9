"""The estimated timeline of one replica in Chrome's trace format: a process for each IPU."""

from __future__ import annotations

from typing import Any

from ipusim.cost import Estimate
from ipusim.cost.timing import Span

Event = dict[str, Any]


def chrome_trace(estimate: Estimate) -> dict[str, Any]:
    """Return the trace of the lower bound's timeline, as data that `json` can write."""
    spans = estimate.timing.spans
    ipus = range(estimate.placement.ipus_per_replica)
    events = [_name("process_name", ipu, 0, f"IPU {ipu}") for ipu in ipus]
    for ipu, io in sorted({(span.ipu, span.on_io_tiles) for span in spans}):
        events.append(_name("thread_name", ipu, io, "IO tiles" if io else "compute tiles"))
    for span in spans:
        events.append(_event(span, 0))
        events += (_event(part, span.start) for part in span.parts)
    # Perfetto would stack events of no length, one inside another.
    events = [event for event in events if event.get("dur") != 0]
    about = {"system": estimate.placement.system.name, "times": "a lower-bound estimate from peak rates"}
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}


def _name(what: str, ipu: int, thread: int, name: str) -> Event:
    return {"ph": "M", "name": what, "pid": ipu, "tid": int(thread), "args": {"name": name}}


def _event(span: Span, offset: float) -> Event:
    # Viewers keep whole nanoseconds. Rounding both ends alike keeps neighbours from overlapping there.
    start, end = (round((offset + span.start + seconds) * 1e9) for seconds in (0, span.seconds))
    details = {"micro-batch": span.micro_batch, "source": span.source or None}
    return {
        "ph": "X",
        "name": span.label,
        "cat": span.activity,
        "pid": span.ipu,
        "tid": int(span.on_io_tiles),
        "ts": start / 1000,
        "dur": (end - start) / 1000,
        "args": {key: value for key, value in details.items() if value is not None},
    }
