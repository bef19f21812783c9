"""One IPU's memory over the schedule, stacked by kind, against its capacity."""

from __future__ import annotations

import itertools
from xml.etree.ElementTree import Element

import numpy as np

from ipusim.cost import Memory
from ipusim.cost.memory import KINDS
from ipusim.cost.steps import DeviceStep
from poprep.reports.markup import box, label, picture, tag
from poprep.reports.wording import KIND_NAMES, share, size

_WIDTH, _HEIGHT = 540, 214
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 532, 22, 188
_PART_WIDTHS = {"forward": 3, "backward": 5, "update": 2, "schedule": 1}
_OTHER_IPU_WIDTH = 0.1
_VISIBLE_SHARE = 0.1
"""Below this share of the capacity, a picture to the capacity's scale would show nothing."""


def memory_picture(memory: Memory, ipu: int, capacity: int) -> Element:
    """Return the picture for one IPU. All of a replica's IPUs are drawn to one scale."""
    profile, parts = memory.ipus[ipu], _parts(memory.steps)
    highest = max(1, *(other.peak_bytes for other in memory.ipus))
    ceiling = max(highest, capacity) if highest >= _VISIBLE_SHARE * capacity else 1.25 * highest
    edges = _edges(memory.steps, parts, ipu)

    def y_of(count: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * float(count) / ceiling

    shapes = []
    for count in (0, ceiling / 2, ceiling):
        shapes += [_rule(y_of(count), "grid"), label(_LEFT - 6, y_of(count) + 4, size(count), "end")]
    # A column of pixels shows the fullest of its steps, so no peak is lost.
    columns = np.split(np.arange(len(edges) - 1), 1 + np.flatnonzero(np.diff(np.floor(edges[:-1]))))
    totals = profile.live.sum(axis=0)
    stacked = profile.live[:, [column[totals[column].argmax()] for column in columns]].cumsum(axis=0)
    rights = [edges[column[-1] + 1] for column in columns]
    for row in reversed(np.flatnonzero(profile.live.any(axis=1))):
        hint = tag("title", f"{KIND_NAMES[KINDS[row]]}: {size(profile.live[row, profile.peak_step])} at the peak")
        shapes.append(tag("path", [hint], d=_area(rights, list(map(y_of, stacked[row]))), class_=KINDS[row]))
    if capacity <= ceiling:
        shapes += [_rule(y_of(capacity), "limit"), label(_RIGHT, y_of(capacity) - 5, "capacity", "end", "limit")]
    else:
        shapes.append(label(_RIGHT, _TOP - 5, f"capacity: {size(capacity)}, off the scale", "end", "limit"))
    x, y = (edges[profile.peak_step] + edges[profile.peak_step + 1]) / 2, y_of(profile.peak_bytes)
    text = f"{size(profile.peak_bytes)}, {share(profile.peak_bytes, capacity)} of capacity"
    is_left = x < (_LEFT + _RIGHT) / 2
    shapes += [
        tag("circle", cx=x, cy=y, r=3.5, class_="peak"),
        label(x + 6 if is_left else min(x - 6, _RIGHT - 60), y - 7, text, "start" if is_left else "end", "strong"),
    ]
    for name, steps in parts.items():
        left, right = edges[steps.start], edges[steps.stop]
        shapes.append(box(left, _BOTTOM + 4, right - left - 2, 2, class_="rank"))
        shapes.append(label((left + right) / 2, _BOTTOM + 20, name, "middle"))
    return picture(_WIDTH, _HEIGHT, f"Memory of IPU {ipu} over the schedule", shapes)


def _parts(steps: list[DeviceStep]) -> dict[str, range]:
    backward = [index for index, step in enumerate(steps) if step.site.part == "backward"]
    if not backward:
        return {"schedule": range(max(len(steps), 1))}
    first, last = backward[0], backward[-1] + 1
    parts = {"forward": range(first), "backward": range(first, last), "update": range(last, len(steps))}
    return {name: part for name, part in parts.items() if part}


def _edges(steps: list[DeviceStep], parts: dict[str, range], ipu: int) -> list[float]:
    """Where each step starts. An update has most of the ops and other IPUs' steps change little, so both are narrow."""
    widths = np.array([1 if step.ipu == ipu else _OTHER_IPU_WIDTH for step in steps] or [1], float)
    for name, part in parts.items():
        widths[part] *= _PART_WIDTHS[name] / widths[part].sum()
    return (_LEFT + (_RIGHT - _LEFT) * np.cumsum([0, *widths]) / widths.sum()).tolist()


def _rule(y: float, style: str) -> Element:
    return tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_=style)


def _area(rights: list[float], heights: list[float]) -> str:
    levels = itertools.groupby(zip(rights, heights), key=lambda corner: f"{corner[1]:.1f}")
    return f"M{_LEFT} {_BOTTOM}" + "".join(f"V{y}H{list(run)[-1][0]:.1f}" for y, run in levels) + f"V{_BOTTOM}Z"
