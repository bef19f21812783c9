"""The style sheets of the page and of the picture."""

from __future__ import annotations

import re
from importlib.resources import files

_LIGHT = {
    "ink": "#1b2330",
    "soft": "#5d6878",
    "line": "#dde2ea",
    "paper": "#fff",
    "panel": "#f4f6f9",
    "alarm": "#c62f3b",
}
_DARK = {
    "ink": "#e6eaf0",
    "soft": "#9aa5b5",
    "line": "#323a47",
    "paper": "#14181f",
    "panel": "#1d232d",
    "alarm": "#ff7b85",
}


def page_style() -> str:
    """Return the page's CSS, which follows the reader's choice of a light or dark theme."""
    light, dark = ("".join(f"--{name}: {colour}; " for name, colour in theme.items()) for theme in (_LIGHT, _DARK))
    themes = (
        f":root {{ color-scheme: light dark; {light}}}\n@media (prefers-color-scheme: dark) {{ :root {{ {dark}}} }}"
    )
    return "\n".join([themes, _read("pictures.css"), _read("page.css")])


def picture_style() -> str:
    """Return CSS for an SVG file. It has no variables, because only browsers know them."""
    return re.sub(r"var\(--(\w+)\)", lambda match: _LIGHT[match[1]], _read("pictures.css"))


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text()
