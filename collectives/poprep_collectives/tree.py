"""The one order of summation.

Members 0..k-1 are combined by a binary tree that splits at the largest power of two below the count. Its node
`(level, index)` covers members `index << level` up to `(index + 1) << level`, cut off at k. Blocks, threads and
ranks each compute whole nodes, so how the members are divided among them changes no bit.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

Subtree = tuple[int, int]


def tree_reduce(x: np.ndarray, combine: np.ufunc) -> np.ndarray:
    """Combine the members along axis 0. With one member the result is a view of `x`."""
    while len(x) > 1:
        paired = combine(x[0:-1:2], x[1::2])
        x = np.concatenate([paired, x[-1:]]) if len(x) % 2 else paired
    return x[0]


def full_subtrees(start: int, stop: int) -> Iterator[Subtree]:
    """Cover members `start..stop-1` with the largest nodes that have a power of two of members."""
    while start < stop:
        level = (stop - start).bit_length() - 1
        if start:
            level = min(level, (start & -start).bit_length() - 1)
        yield level, start >> level
        start += 1 << level


def largest_subtrees(members: range, size: int) -> list[Subtree]:
    """Return the nodes that a `PartialTree` holds once it has been given exactly `members`, in sorted order."""
    tree = PartialTree(size, np.add)
    for node in full_subtrees(members.start, members.stop):
        tree.add(node, np.empty(0))
    return sorted(tree.nodes)


class PartialTree:
    """A reduction in progress. Nodes arrive in any order, and siblings are combined as soon as both are here."""

    def __init__(self, size: int, combine: np.ufunc) -> None:
        self.size = size
        self.combine = combine
        self.nodes: dict[Subtree, tuple[np.ndarray, bool]] = {}

    def add(self, node: Subtree, value: np.ndarray, scratch: bool = False) -> None:
        """Take the value of one node. `scratch` allows it to be overwritten."""
        level, index = node
        while 1 << level < self.size:
            if (index ^ 1) << level < self.size:
                if (level, index ^ 1) not in self.nodes:
                    break
                other, other_scratch = self.nodes.pop((level, index ^ 1))
                out = other if other_scratch else value if scratch else None
                value = self.combine(other, value, out=out) if index & 1 else self.combine(value, other, out=out)
                scratch = True
            level, index = level + 1, index >> 1
        self.nodes[level, index] = value, scratch

    def root(self) -> np.ndarray:
        """Return the total, once every member has been added."""
        ((value, _),) = self.nodes.values()
        return value
