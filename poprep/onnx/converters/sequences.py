"""Sequences of tensors, as exporters make for `split`, `unbind` and `stack`. They are resolved at import."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ipusim.ops.slicing import Concat, Split
from ipusim.types import INT32, check
from ipusim.value import Value, constant, full
from poprep.onnx.operands import integers, scalar
from poprep.onnx.registry import OnnxNode, converts, normalise_axis


@converts("SequenceConstruct", "SequenceEmpty")
def construct(node: OnnxNode, *items: Value) -> Value:
    return _sequence(node, items)


@converts("SplitToSequence")
def split_to_sequence(node: OnnxNode, x: Value, split: Value | None = None) -> Value:
    axis = normalise_axis(node.get("axis", 0), x.rank)
    total, lengths = x.shape[axis], integers(node, split) or (1,)
    if split is None or split.rank == 0:
        check(lengths[0] > 0, f"The length of each part must be positive, but it is {lengths[0]}.")
        lengths = tuple(min(lengths[0], total - start) for start in range(0, total, lengths[0]))
    parts = Split(axis, lengths).apply(x)
    if split is None and not node.get("keepdims", 1):
        parts = tuple(part.reshape(x.shape[:axis] + x.shape[axis + 1 :]) for part in parts)
    return _sequence(node, parts)


@converts("SequenceAt")
def item_at(node: OnnxNode, sequence: Value, position: Value) -> Value:
    items = _items(node, sequence)
    return items[_position(items, scalar(node, position))]


@converts("SequenceInsert")
def insert(node: OnnxNode, sequence: Value, x: Value, position: Value | None = None) -> Value:
    items = _items(node, sequence)
    index = len(items) if position is None else scalar(node, position)
    check(abs(index) <= len(items), f"Position {index} is out of range for a sequence of {len(items)}.")
    return _sequence(node, [*items[:index], x, *items[index:]])


@converts("SequenceErase")
def erase(node: OnnxNode, sequence: Value, position: Value | None = None) -> Value:
    items = _items(node, sequence)
    del items[_position(items, -1 if position is None else scalar(node, position))]
    return _sequence(node, items)


@converts("SequenceMap")
def apply_to_each(node: OnnxNode, sequence: Value, *others: Value) -> list[Value]:
    """The other inputs are sequences of the same length, or tensors that every item shares."""
    importer, items = node.importer, _items(node, sequence)
    columns = [_items(node, x) if x in importer.sequences else [x] * len(items) for x in others]
    check(all(len(column) == len(items) for column in columns), f"Each sequence must have {len(items)} items.")
    rows = [importer.inline(node["body"], arguments) for arguments in zip(items, *columns)]
    return [_sequence(node, (row[index] for row in rows)) for index in range(len(node["body"].output))]


@converts("SequenceLength")
def length(node: OnnxNode, sequence: Value) -> Value:
    return full((), INT32, len(_items(node, sequence)))


@converts("ConcatFromSequence")
def concatenate(node: OnnxNode, sequence: Value) -> Value:
    items, stacks = _items(node, sequence), node.get("new_axis", 0)
    check(items, "An empty sequence cannot be concatenated.")
    axis = normalise_axis(node["axis"], items[0].rank + stacks)
    return Concat(axis)(*(x.reshape([*x.shape[:axis], 1, *x.shape[axis:]]) if stacks else x for x in items))


def _position(items: list[Value], index: int) -> int:
    check(-len(items) <= index < len(items), f"Position {index} is out of range for a sequence of {len(items)}.")
    return index


def _sequence(node: OnnxNode, items: Iterable[Value]) -> Value:
    """Record a sequence, and return the empty constant that represents it in the graph."""
    handle = constant(np.empty(0, INT32))
    node.importer.sequences[handle] = list(items)
    return handle


def _items(node: OnnxNode, sequence: Value) -> list[Value]:
    items = node.importer.sequences.get(sequence)
    check(items is not None, "A sequence cannot be a model's input, be carried by a loop or come out of a branch.")
    return list(items or [])
