"""A report as one SVG picture: the headlines, the fullest IPUs' memory, and the timeline."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element, tostring

from ipusim.cost import Estimate
from ipusim.cost.memory import KINDS
from poprep.reports import tables
from poprep.reports.figures import Figures
from poprep.reports.markup import box, label, tag
from poprep.reports.memory_picture import memory_picture
from poprep.reports.styles import picture_style
from poprep.reports.timeline_picture import timeline_picture
from poprep.reports.wording import ACTIVITY_NAMES, KIND_NAMES, printable

_MARGIN, _WIDTH = 20, 1100
_SHOWN_IPUS = 2
_LETTER_WIDTH = 6
_STANDING_ALONE = {"Step time": "Step, lower bound"}
"""Names for the headlines that would mislead without their captions."""


def poster(figures: Figures, estimate: Estimate) -> str:
    """Return the text of an SVG file that needs no other."""
    title = f"{printable(figures['name']) or 'The program'} on {figures['system']}"
    shapes = [label(0, 20, title, style="title"), label(0, 40, tables.job(figures))]
    headlines = tables.headlines(figures)
    pitch = (_WIDTH + 8) / len(headlines)
    for index, (name, value, _) in enumerate(headlines):
        x = index * pitch
        shapes += [box(x, 54, pitch - 8, 56, rx=8, class_="lane"), label(x + 12, 74, _STANDING_ALONE.get(name, name))]
        shapes.append(label(x + 12, 98, value, style="title"))
    memory, peaks = estimate.memory, figures["peak_bytes"]
    shown = sorted(sorted(range(len(peaks)), key=lambda ipu: -peaks[ipu])[:_SHOWN_IPUS])
    present = [kind for row, kind in enumerate(KINDS) if any(memory.ipus[ipu].live[row].any() for ipu in shown)]
    shapes += _legend({kind: KIND_NAMES[kind] for kind in present}, 138)
    for index, ipu in enumerate(shown):
        x = index * (_WIDTH + _MARGIN) / _SHOWN_IPUS
        shapes.append(label(x, 164, f"Memory of IPU {ipu}", style="strong"))
        shapes.append(_placed(memory_picture(memory, ipu, figures["capacity_bytes"]), x, 164))
    bottom = 378.0
    if spans := estimate.timing.spans:
        activities = {span.activity for span in spans}
        shapes += _legend({key: name for key, name in ACTIVITY_NAMES.items() if key in activities}, bottom + 26)
        shapes.append(_placed(timeline_picture(estimate.timing), 0, bottom + 36))
        bottom += 36 + _extent(shapes[-1])[1]
    width, height = _WIDTH + 2 * _MARGIN, bottom + 2 * _MARGIN
    content = [
        tag("title", title),
        tag("style", picture_style()),
        box(0, 0, width, height, rx=10, class_="paper"),
        tag("g", shapes, transform=f"translate({_MARGIN} {_MARGIN})"),
    ]
    root = tag("svg", content, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width:g} {height:g}", role="img")
    return tostring(root, encoding="unicode") + "\n"


def _legend(entries: Mapping[str, str], y: float) -> Iterator[Element]:
    x = 0
    for style, text in entries.items():
        yield box(x, y - 9, 10, 10, rx=2, class_=style)
        yield label(x + 15, y, text)
        x += 34 + _LETTER_WIDTH * len(text)


def _extent(picture: Element) -> tuple[float, float]:
    width, height = map(float, picture.attrib["viewBox"].split()[2:])
    return width, height


def _placed(picture: Element, x: float, y: float) -> Element:
    width, height = _extent(picture)
    return tag("svg", picture, x=x, y=y, width=width, height=height, viewBox=picture.attrib["viewBox"])
