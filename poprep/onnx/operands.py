"""Reading the operands of a node that must be known at import: shapes, axes and counts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ipusim.types import Shape, check
from ipusim.value import Value
from poprep.onnx.registry import OnnxNode, normalise_axis


def integers(node: OnnxNode, x: Value | None, attribute: str = "") -> Shape:
    """The input `x` or, without it, the attribute that it replaced in a later opset. Empty if both are absent."""
    return tuple(map(int, node.get(attribute, ()) if x is None else node.static(x).ravel()))


def scalar(node: OnnxNode, x: Value) -> Any:
    """Return the value of a constant input that has one element, as a Python number."""
    check(x.type.size == 1, f"{node.op_type} expected a single number, but got {x.type}.")
    return node.static(x).item()


def distinct_axes(axes: Iterable[int], rank: int) -> Shape:
    """Make the axes non-negative, and refuse one that is out of range or repeated."""
    result = tuple(normalise_axis(axis, rank) for axis in axes)
    check(len(set(result)) == len(result), f"The axes {list(result)} name an axis more than once.")
    return result
