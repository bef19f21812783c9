"""Ops that cut, join and pad tensors."""

from __future__ import annotations

import numpy as np

from ipusim.errors import popart_exception
from ipusim.ops.dynamic import DynamicAdd, DynamicSlice, DynamicUpdate, SequenceSlice, as_window, dynamic_zero
from ipusim.ops.elementwise import where
from ipusim.ops.padding import pad
from ipusim.ops.slicing import Concat, Split, sliced, subsample_slices
from ipusim.types import Shape, check
from ipusim.value import Value, constant, zeros_like
from poprep.onnx.operands import distinct_axes, integers, scalar
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts, normalise_axis


@converts("Concat")
def concat(node: OnnxNode, first: Value, *others: Value) -> Value:
    return Concat(normalise_axis(node.get("axis", 1), first.rank))(first, *others)


@converts("Split")
def split(node: OnnxNode, x: Value, lengths: Value | None = None) -> tuple[Value, ...]:
    axis, count = normalise_axis(node.get("axis", 0), x.rank), node.output_count
    parts, total = integers(node, lengths, "split"), x.shape[axis]
    if not parts:
        even = node.opset >= 18 or total % count == 0  # Since opset 18 the last part may be shorter.
        check(even, f"Cannot split axis {axis}, of length {total}, into {count} equal parts. Give their lengths.")
        longest = -(-total // count)
        parts = (*(longest,) * (count - 1), total - longest * (count - 1))
    check(len(parts) == count, f"Split has {count} outputs, but the lengths {list(parts)} are for {len(parts)}.")
    return Split(axis, parts).apply(x)


@converts("Slice")
@converts("Slice", domain=GRAPHCORE)
def slice_of(node: OnnxNode, x: Value, *bounds: Value | None) -> Value:
    names = ("starts", "ends", "axes", "steps")
    given = dict(zip(names, bounds))
    starts, ends, axes, steps = (_slice_operand(node, name, given.get(name), i) for i, name in enumerate(names, 1))
    axes, steps = distinct_axes(axes or range(len(starts)), x.rank), steps or (1,) * len(starts)
    check(
        len(starts) == len(ends) == len(axes) == len(steps),
        f"The starts {list(starts)}, ends {list(ends)}, axes {list(axes)} and steps {list(steps)} differ in number.",
    )
    check(all(steps), f"The steps of a Slice cannot be 0, but they are {list(steps)}.")
    # Going backwards from before the beginning, ONNX starts at the first entry where Python takes nothing.
    starts = tuple(max(start, -x.shape[axis]) for start, axis in zip(starts, axes))
    return sliced(x, dict(zip(axes, map(slice, starts, ends, steps))))


@converts("Subsample", domain=GRAPHCORE)
def subsample(node: OnnxNode, x: Value) -> Value:
    return sliced(x, subsample_slices(node["strides"], x.rank))


@converts("Reverse", domain=GRAPHCORE)
def reverse(node: OnnxNode, x: Value) -> Value:
    axes = node.get("dimensions", ())
    for axis in axes:
        check(axis >= 0, f"Reverse got the invalid dimension '{axis}'. Only positive dimensions are supported.")
        check(axis < x.rank, f"Reverse got the invalid dimension '{axis}' for input tensor of rank {x.rank}.")
        check(axes.count(axis) == 1, f"Dimension {axis} appears multiple times in {list(axes)}. Name each one once.")
    return sliced(x, dict.fromkeys(axes, slice(None, None, -1)))


@converts("Pad")
def padded(
    node: OnnxNode, x: Value, pads: Value | None = None, value: Value | None = None, axes: Value | None = None
) -> Value:
    amounts, chosen = integers(node, pads, "pads"), distinct_axes(integers(node, axes) or range(x.rank), x.rank)
    check(
        len(amounts) == 2 * len(chosen),
        f"Padding vector (length {len(amounts)}) must have 2 values for each of the {len(chosen)} padded axes.",
    )
    widths = dict(zip(chosen, zip(amounts, amounts[len(chosen) :])))
    filler = scalar(node, value) if value else node.get("value", 0)
    return pad(x, [widths.get(axis, (0, 0)) for axis in range(x.rank)], node.get("mode", "constant"), filler)


@converts("Trilu")
def triangle(node: OnnxNode, x: Value, k: Value | None = None) -> Value:
    check(x.rank >= 2, f"Trilu takes matrices, but got {x.type}.")
    diagonal = scalar(node, k) if k else 0
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return where(constant(offsets >= diagonal if node.get("upper", 1) else offsets <= diagonal), x, 0)


@converts("DynamicSlice", domain=GRAPHCORE)
def dynamic_slice(node: OnnxNode, x: Value, index: Value, like: Value | None = None) -> Value:
    """The optional third input gives the result's shape, which may lack the sliced axis of length 1."""
    part = DynamicSlice(*_window(node, x))(x, index)
    return part.reshape(like.shape) if like else part


@converts("DynamicUpdate", "DynamicAdd", domain=GRAPHCORE)
def dynamic_write(node: OnnxNode, x: Value, index: Value, update: Value) -> Value:
    axes, sizes = _window(node, x)
    op = DynamicAdd(axes) if node.op_type == "DynamicAdd" else DynamicUpdate(axes, bool(node.get("noOverlap", 0)))
    return op(x, index, as_window(update, x, axes, sizes))


@converts("DynamicZero", domain=GRAPHCORE)
def zeroed(node: OnnxNode, x: Value, index: Value) -> Value:
    return dynamic_zero(x, index, *_window(node, x))


@converts("SequenceSlice", domain=GRAPHCORE)
def sequence_slice(node: OnnxNode, source: Value, destination: Value, *runs: Value) -> Value:
    return SequenceSlice()(source, zeros_like(destination) if node.get("zeroUnused", 0) else destination, *runs)


def _window(node: OnnxNode, x: Value) -> tuple[Shape, Shape]:
    return distinct_axes(node["axes"], x.rank), node["sizes"]


def _slice_operand(node: OnnxNode, name: str, x: Value | None, position: int) -> Shape:
    try:
        return integers(node, x, name)
    except popart_exception as error:
        raise popart_exception(
            f"Need the value of the ai.onnx.Slice:{min(node.opset, 11)} input '{name}' to determine the output shape, "
            "but was unable because [Tensor::getDataViaGraphTraversal] Could not work out tensor data for "
            f"{node.proto.input[position]}."
        ) from error
