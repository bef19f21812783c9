"""Getting the ranks' rows of a variable to the rank that writes the file, one bounded piece at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from ipusim.engine.rows import Rows
from ipusim.formats import from_carrier
from ipusim.state import Variable
from poprep.files.container.pieces import may_use_threads, piece_length
from poprep.job.agreement import checksum, exchange
from poprep.job.distribution import Distribution, translated_errors
from poprep_collectives import Layout

CALL = "save_checkpoint"
ROOT = 0


@dataclass
class Piece:
    """Consecutive elements of a dataset that one rank holds."""

    rank: int
    per_replica: bool
    """It belongs to the dataset of every replica's value."""
    start: int
    size: int = 0
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    """For each stretch: the position of a replica among the rank's, and a range of elements in that replica's row."""

    def cut_from(self, rows: Rows, dtype: np.dtype) -> np.ndarray:
        """Return the elements, given the rank's rows. They may be the rows' own memory."""
        parts = [rows.data[rows.sharing.row_of[index], ...].reshape(-1)[a:b] for index, a, b in self.spans]
        return _narrowed(parts[0] if len(parts) == 1 else np.concatenate(parts), dtype)


def pieces_of(variable: Variable, layout: Layout, per_replica: bool) -> Iterator[Piece]:
    """Cut a variable's dataset into pieces. A group's value comes from its first replicas, without shards' padding."""
    if per_replica:
        runs = variable.grouping.split(variable.shards)
        holders = runs.members[runs.group_of]
    else:
        holders = variable.grouping.members[:, : variable.shards]
    whole, shard, limit = math.prod(variable.whole_shape), variable.type.size, piece_length(variable.type.dtype)
    piece = Piece(ROOT, per_replica, 0)
    for replicas in holders.tolist():
        for number, replica in enumerate(replicas):
            rank, index = divmod(replica, layout.per_rank)
            length = min(shard, whole - number * shard)
            for first in range(0, length, limit):
                size = min(limit, length - first)
                if rank != piece.rank or piece.size + size > limit:
                    if piece.size:
                        yield piece
                    piece = Piece(rank, per_replica, piece.start + piece.size)
                piece.spans.append((index, first, first + size))
                piece.size += size
    if piece.size:
        yield piece


def gather(
    distribution: Distribution,
    variable: Variable,
    rows: Rows,
    per_replica: bool,
    writers: Collection[int],
    take: Callable[[Piece, np.ndarray], None],
) -> list[Piece]:
    """Call `take`, on the root, with each piece that none of the ranks `writers` holds. Those return their own."""
    rank, dtype, label = distribution.layout.rank, variable.type.dtype, f"saving {variable.name!a}"
    own = []
    with translated_errors():
        for dataset in (False, True)[: 1 + per_replica]:
            for piece in pieces_of(variable, distribution.layout, dataset):
                if piece.rank in writers:
                    own += [piece] if piece.rank == rank else []
                elif piece.rank == rank:
                    distribution.transport.exchange({ROOT: [piece.cut_from(rows, dtype)]}, {}, label)
                elif rank == ROOT:
                    distribution.transport.exchange({}, {piece.rank: [array := np.empty(piece.size, dtype)]}, label)
                    take(piece, array)
    return own


def replicas_differ(distribution: Distribution, variable: Variable, rows: Rows) -> bool:
    """Tell whether replicas that were loaded alike hold different bytes. The layout does not change the answer."""
    if variable.grouping.size == variable.shards:
        return False

    def differ(labels: np.ndarray) -> bool:
        return len(set(zip(variable.holdings.tolist(), labels.tolist()))) > variable.grouping.count * variable.shards

    if distribution.layout.ranks == 1 and not differ(rows.sharing.row_of):
        return False
    own = np.array([_checksum(row, variable.type.dtype) for row in rows.data])[rows.sharing.row_of]
    return differ(np.concatenate(list(exchange(distribution, own.tolist(), CALL).values())))


def _checksum(row: np.ndarray, dtype: np.dtype) -> int:
    """In the variable's own dtype, because one rank may hold it in that and another as float32."""
    flat, total, step = np.reshape(row, -1), 0, piece_length(row.dtype)
    for start in range(0, flat.size, step):
        total = checksum(_narrowed(flat[start : start + step], dtype), total)
    return total


def _narrowed(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return from_carrier(array, dtype) if may_use_threads() else array.astype(dtype, copy=False)
