"""Building HTML and SVG as a tree, so that every name in it is escaped when the tree is written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from xml.etree.ElementTree import Element, tostring

from poprep.reports.styles import page_style


def tag(name: str, content: str | Iterable[Element] = (), /, **attributes: str | float) -> Element:
    """Return an element. In attribute names an underscore stands for a hyphen, and a trailing one is dropped."""
    values = {
        key.rstrip("_").replace("_", "-"): f"{value:.2f}" if isinstance(value, float) else str(value)
        for key, value in attributes.items()
    }
    element = Element(name, values)
    if isinstance(content, str):
        element.text = content
    else:
        element.extend(list(content))
    return element


def document(title: str, body: Iterable[Element], style: str = "") -> str:
    """Return the HTML of a whole page. `style` adds to the CSS that all pages have."""
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", page_style() + style),
    ]
    page = tag("html", [tag("head", head), tag("body", body)], lang="en")
    return "<!DOCTYPE html>\n" + tostring(page, encoding="unicode", method="html")


def picture(width: float, height: float, description: str, shapes: Iterable[Element]) -> Element:
    """Return an `svg` element that scales with the page."""
    box = f"0 0 {width:g} {height:g}"
    return tag("svg", shapes, viewBox=box, role="img", aria_label=description, style=f"max-width:{width * 1.15:g}px")


def box(x: float, y: float, width: float, height: float, hint: str = "", **attributes: str | float) -> Element:
    """Return a rectangle. `hint` shows when the pointer rests on it."""
    return tag("rect", [tag("title", hint)] if hint else [], x=x, y=y, width=width, height=height, **attributes)


def label(x: float, y: float, text: str, anchor: str = "start", style: str = "") -> Element:
    """Return SVG text. `style` is a CSS class."""
    return tag("text", text, x=x, y=y, text_anchor=anchor, class_=style)


def legend(entries: Mapping[str, str]) -> Element:
    """Return a line of colour keys. `entries` maps a CSS class to what its colour means."""
    keys = (tag("span", [tag("i", class_=style), tag("span", text)], class_="key") for style, text in entries.items())
    return tag("p", keys, class_="legend")
