"""How a variable's values are made from a tensor in a source, one part at a time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ipusim.state import Variable
from poprep.checkpoints.source import Source
from poprep.files.container import piece_length
from poprep.files.dtypes import cast, rescaled


@dataclass
class Recipe(ABC):
    """Fills parts of a variable's rows. A row is one group's whole value or, if `per_replica`, one replica's."""

    source: Source
    name: str
    """The tensor's name in the source."""
    variable: Variable
    factor: float = field(default=1, kw_only=True)
    """What brings optimizer state from the scale at which it was saved to the session's."""
    per_replica = False

    @abstractmethod
    def fill(self, row: int, start: int, out: np.ndarray) -> None:
        """Fill the flat array `out` from the flat index `start` of a row."""

    def check_cast(self) -> None:
        """Raise `popart_exception` now if `fill` would meet a value that does not fit the variable's dtype."""
        stored, dtype = self.source.listed[self.name].stored, self.variable.type.dtype
        if stored.dtype != dtype or self.factor != 1:
            size = self.variable.grouping.replicas * self._row_size if self.per_replica else stored.size
            for start in range(0, size, step := piece_length(stored.dtype)):
                self._read(start, np.empty(min(step, size - start), dtype))

    @property
    def _row_size(self) -> int:
        return math.prod(self.variable.whole_shape)

    def _read(self, start: int, out: np.ndarray) -> None:
        dtype = self.source.listed[self.name].stored.dtype
        if dtype == out.dtype and self.factor == 1:
            self.source.read_part(self.name, start, out, self.per_replica)
            return
        for done in range(0, len(out), step := piece_length(dtype)):
            piece = np.empty(min(step, len(out) - done), dtype)
            self.source.read_part(self.name, start + done, piece, self.per_replica)
            if self.factor != 1:
                piece = rescaled(piece, self.factor, out.dtype, self.name)
            out[done : done + step] = cast(piece, out.dtype, self.name)


class ByGroup(Recipe):
    """Each group gets the same group's value."""

    def fill(self, row: int, start: int, out: np.ndarray) -> None:
        """Read straight from the source."""
        self._read(row * self._row_size + start, out)


class ByReplica(Recipe):
    """Each replica gets the value of the one that had its place in its group. The groups' members may have changed."""

    per_replica = True

    def fill(self, row: int, start: int, out: np.ndarray) -> None:
        """Read from the source's values of every replica."""
        saved, grouping = self.source.listed[self.name].grouping, self.variable.grouping
        assert saved
        replica = int(saved.members[grouping.group_of[row], grouping.index_of[row]])
        self._read(replica * self._row_size + start, out)


class Repeated(Recipe):
    """The source's groups are all equal, and every group gets that value."""

    def fill(self, row: int, start: int, out: np.ndarray) -> None:
        """Read from the first group."""
        self._read(start, out)


class Reseeded(Recipe):
    """Groups keep their random seeds as far as the source has them. The others' are derived from all of those."""

    def fill(self, row: int, start: int, out: np.ndarray) -> None:
        """Copy or derive a seed."""
        saved = self._saved
        seed = saved[row] if row < len(saved) else np.random.SeedSequence([*saved.flat, row]).generate_state(2)
        out[...] = seed[start : start + len(out)]

    @cached_property
    def _saved(self) -> np.ndarray:
        return self.source[self.name].reshape(-1, 2)


@dataclass
class Regrouped(Recipe):
    """The source's `groups` values are joined along `axis`, and cut into as many equal parts as the variable has.

    Seen as a matrix, with a line for each index of the axes before `axis`, the joined tensor has each group's value
    as a band of columns. So a block of one band is made of blocks of the source's bands.
    """

    axis: int
    groups: int

    def fill(self, row: int, start: int, out: np.ndarray) -> None:
        """Fill the rest of the first line, then whole lines, then the start of the last."""
        width = math.prod(self.variable.whole_shape[self.axis :])
        while len(out):
            saved_width = width * self.variable.grouping.count // self.groups
            line, column = divmod(start, width)
            columns = min(width - column, len(out))
            most_lines = max(1, piece_length(out.dtype) // saved_width) if columns == width else 1
            block = out[: columns * min(len(out) // columns, most_lines)].reshape(-1, columns)
            self._fill_block(block, line, row * width + column, saved_width)
            start, out = start + block.size, out[block.size :]

    def _fill_block(self, block: np.ndarray, line: int, column: int, saved_width: int) -> None:
        """`line` and `column` are the place of the block's first element in the joined tensor."""
        saved_size = self.source.listed[self.name].stored.size // self.groups
        while block.shape[1]:
            group, offset = divmod(column, saved_width)
            part, first = block[:, : saved_width - offset], group * saved_size + line * saved_width
            if len(block) == 1:
                self._read(first + offset, part[0])
            else:
                lines = np.empty((len(block), saved_width), block.dtype)
                self._read(first, lines.reshape(-1))
                part[...] = lines[:, offset : offset + part.shape[1]]
            column, block = column + part.shape[1], block[:, part.shape[1] :]
