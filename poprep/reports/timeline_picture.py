"""What each IPU of a replica does over a run. Stretches that only repeat what came before are cut short."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np

from ipusim.cost.timing import SKIPPED, Span, Timing
from poprep.reports.markup import box, label, picture
from poprep.reports.wording import duration, printable

_WIDTH, _LEFT, _TOP, _LANE, _BAR = 1100, 66, 20, 32, 26
_CUT = 0.05
"""The width that a skipped stretch gets, as a share of all that is shown in full."""


def timeline_picture(timing: Timing) -> Element:
    """Return a picture with a lane for each IPU, and one more for its IO tiles if it uses them."""
    lanes = sorted({(span.ipu, span.on_io_tiles) for span in timing.spans})
    times, places = _axis(timing)

    def x_of(seconds: float) -> float:
        return float(np.interp(seconds, times, places))

    shapes = []
    for row, (ipu, io) in enumerate(lanes):
        y = _TOP + row * _LANE
        shapes += [label(0, y + 17, f"IPU {ipu}" + " IO" * io), box(_LEFT, y, _WIDTH - _LEFT, _BAR, class_="lane")]
        own = [span for span in timing.spans if (span.ipu, span.on_io_tiles) == (ipu, io)]
        for span in _merged(own, pixel=_shown_seconds(timing) / _WIDTH):
            left, right = x_of(span.start), x_of(span.start + span.seconds)
            what = span.label if span.micro_batch is None else f"{span.label}, micro-batch {span.micro_batch}"
            hint = f"{printable(what)}: {duration(span.seconds)}"
            shapes.append(box(left, y, max(right - left - 0.6, 0.4), _BAR, hint, class_=span.activity))
            if span.micro_batch is not None and right - left > 2 + 7 * len(str(span.micro_batch)):
                shapes.append(label((left + right) / 2, y + 17, str(span.micro_batch), "middle", "inside"))
    bottom = _TOP + len(lanes) * _LANE + 10
    cuts = {span.start: span for span in timing.spans if span.activity == SKIPPED}.values()
    notes = [(x_of(span.start + span.seconds / 2), span.label) for span in cuts]
    shapes += _spaced(notes, _TOP - 7, 130)
    shapes += _spaced([(x, duration(seconds)) for seconds, x in zip(times, places)], bottom, 52)
    return picture(_WIDTH, bottom + 6, "Estimated timeline of one replica", shapes)


def _cuts(timing: Timing) -> list[tuple[float, float]]:
    """The skipped stretches, in order and without overlaps."""
    cuts: list[tuple[float, float]] = []
    for start, end in sorted((s.start, s.start + s.seconds) for s in timing.spans if s.activity == SKIPPED):
        if cuts and start < cuts[-1][1]:
            start, earlier_end = cuts.pop()
            end = max(end, earlier_end)
        cuts.append((start, end))
    return cuts


def _shown_seconds(timing: Timing) -> float:
    return timing.seconds - sum(end - start for start, end in _cuts(timing))


def _axis(timing: Timing) -> tuple[list[float], list[float]]:
    """The times at which the scale changes, and where they are drawn."""
    cuts = _cuts(timing)
    times = np.array([0, *(time for cut in cuts for time in cut), timing.seconds])
    widths = np.diff(times).clip(0)
    widths[1::2] = widths[1::2].clip(max=min(_CUT, 1 / max(len(cuts), 1)) * widths[::2].sum())
    return times.tolist(), (_LEFT + (_WIDTH - _LEFT) * np.cumsum([0, *widths]) / widths.sum()).tolist()


def _merged(spans: list[Span], pixel: float) -> Iterator[Span]:
    """Join neighbours that are too narrow to tell apart, under the activity that takes most of their time."""
    run: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if run and (span.micro_batch is not None or span.start + span.seconds - run[0].start > 4 * pixel):
            yield _joined(run)
            run = []
        run.append(span)
    if run:
        yield _joined(run)


def _joined(run: list[Span]) -> Span:
    longest = max(run, key=lambda span: span.seconds)
    others = f" and {len(run) - 1} more" if len(run) > 1 else ""
    seconds = run[-1].start + run[-1].seconds - run[0].start
    return replace(longest, start=run[0].start, seconds=seconds, label=longest.label + others)


def _spaced(labels: list[tuple[float, str]], y: float, width: float) -> Iterator[Element]:
    """Labels of about that width, from the right, leaving out those that would collide."""
    free = float("inf")
    for x, text in sorted(labels, reverse=True):
        x = min(x, _WIDTH - width / 2)
        if x + width <= free:
            yield label(x, y, text, "middle")
            free = x
