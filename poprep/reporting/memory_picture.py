"""One IPU's memory over the schedule, stacked by kind, against its capacity."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from ipusim.cost import Memory
from ipusim.cost.memory import KINDS
from poprep.reporting.markup import box, label, picture, tag
from poprep.reporting.wording import KIND_NAMES, share, size

_WIDTH, _HEIGHT = 540, 214
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 532, 22, 188
_COLUMNS = _RIGHT - _LEFT
_VISIBLE_SHARE = 0.1
"""Below this share of the capacity, a picture to the capacity's scale would show nothing."""


def memory_picture(memory: Memory, ipu: int, capacity: int) -> Element:
    """All of a replica's IPUs are drawn to one scale."""
    profile = memory.ipus[ipu]
    highest = max(1, *(other.peak_bytes for other in memory.ipus))
    ceiling = max(highest, capacity) if highest >= _VISIBLE_SHARE * capacity else highest
    steps = profile.live.shape[1]

    def y_of(count: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * count / ceiling

    shapes = []
    for count in (0, ceiling / 2, ceiling):
        shapes += [_rule(y_of(count), "grid"), label(_LEFT - 6, y_of(count) + 4, size(count), "end")]
    # A column shows the fullest of its steps, so no peak is lost.
    columns = np.array_split(np.arange(steps), min(steps, _COLUMNS))
    totals = profile.live.sum(axis=0)
    fullest = [column[totals[column].argmax()] for column in columns]
    edges = [_x(column[0], steps) for column in columns] + [float(_RIGHT)]
    stacked = profile.live[:, fullest].cumsum(axis=0)
    for row in reversed(np.flatnonzero(profile.live.any(axis=1))):
        hint = f"{KIND_NAMES[KINDS[row]]}: {size(profile.live[row, profile.peak_step])} at the peak"
        shapes.append(
            tag("path", [tag("title", hint)], d=_area(edges, list(map(y_of, stacked[row]))), class_=KINDS[row])
        )
    if capacity <= ceiling:
        shapes += [_rule(y_of(capacity), "limit"), label(_RIGHT, y_of(capacity) - 5, "capacity", "end", "limit")]
    x, y = _x(profile.peak_step + 0.5, steps), y_of(profile.peak_bytes)
    text = f"{size(profile.peak_bytes)}, {share(profile.peak_bytes, capacity)} of capacity"
    is_left = x < (_LEFT + _RIGHT) / 2
    shapes += [
        tag("circle", cx=x, cy=y, r=3.5, class_="peak"),
        label(x + 6 if is_left else min(x - 6, _RIGHT - 60), y - 7, text, "start" if is_left else "end", "strong"),
        *_parts(memory, steps),
    ]
    return picture(_WIDTH, _HEIGHT, f"Memory of IPU {ipu} over the schedule", shapes)


def _x(step: float, steps: int) -> float:
    return _LEFT + _COLUMNS * float(step) / steps


def _rule(y: float, style: str) -> Element:
    return tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_=style)


def _area(edges: list[float], heights: list[float]) -> str:
    levels = itertools.groupby(zip(edges[1:], heights), key=lambda corner: f"{corner[1]:.1f}")
    return f"M{_LEFT} {_BOTTOM}" + "".join(f"V{y}H{list(run)[-1][0]:.1f}" for y, run in levels) + f"V{_BOTTOM}Z"


def _parts(memory: Memory, steps: int) -> Iterator[Element]:
    """The axis: which steps are forward, which backward, and which follow the last backward one."""
    backward = [index for index, step in enumerate(memory.steps) if step.site.part == "backward"]
    edges = [0, backward[0], backward[-1] + 1, steps] if backward else [0, steps]
    for name, first, last in zip(["forward", "backward", "update"] if backward else ["schedule"], edges, edges[1:]):
        left, right = _x(first, steps), _x(last, steps)
        yield box(left, _BOTTOM + 4, max(right - left - 2, 0.0), 2, name, class_="rank")
        if right - left > 45:
            yield label((left + right) / 2, _BOTTOM + 20, name, "middle")
