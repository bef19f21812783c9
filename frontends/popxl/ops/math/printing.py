"""Printing tensors while a program runs."""

from __future__ import annotations

from ipusim.ops.debugging import FLOAT_FORMATS, FloatFormat, PrintTensor
from popxl.building import apply
from popxl.tensor import Tensor

__all__ = ["print_tensor"]


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: FloatFormat = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Print `t` to stderr each time the op runs, and return a copy. Only a gradient of that copy can be printed."""
    if float_format not in FLOAT_FORMATS:
        raise ValueError(f"float_format must be one of {', '.join(FLOAT_FORMATS)}, but got {float_format!r}.")
    title = f"print_{t.name}" if title is None else title
    op = PrintTensor(
        title,
        threshold=summarise_threshold,
        edge_items=edge_items,
        line_width=max_line_width,
        digits=digits,
        float_format=float_format,
        separator=separator,
        brackets=(open_bracket, close_bracket),
        print_value=print_self,
        gradient_title=f"{title}_gradient" if print_gradient else None,
    )
    return apply(op, t=t)
