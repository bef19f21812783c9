"""One process's part of a dataset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch


class Partition:
    """A sampler of one contiguous part of `source`, a sequence of indices or of batches of them."""

    def __init__(self, source: Any, index: int, processes: int, multiple: int | None, seed: int | None) -> None:
        """Parts have equal lengths that are a `multiple`, or without one differ by at most 1.

        With a `seed`, all processes shuffle the source alike in each epoch.
        """
        total = len(source)
        if multiple:
            length = total // (processes * multiple) * multiple
            self._span, self._used = range(index * length, (index + 1) * length), processes * length
        else:
            start, stop = (total // processes * i + min(i, total % processes) for i in (index, index + 1))
            self._span, self._used = range(start, stop), total
        self._source, self._seed, self._epoch = source, seed, 0
        self._left_out = torch.zeros(total, dtype=torch.bool)

    def __len__(self) -> int:
        return len(self._span)

    def __iter__(self) -> Iterator[Any]:
        items = list(self._source)
        positions = self._span if self._seed is None else self._shuffle(self._seed)[self._span].tolist()
        yield from (items[position] for position in positions)

    def _shuffle(self, seed: int) -> torch.Tensor:
        """What the last epoch left out is sure to be in this one."""
        generator = torch.Generator().manual_seed((seed + 1_000_003 * self._epoch) % 2**63)
        order = torch.randperm(len(self._left_out), generator=generator)
        order = torch.cat([order[self._left_out[order]], order[~self._left_out[order]]])
        self._epoch += 1
        self._left_out.fill_(False)[order[self._used :]] = True
        return order[torch.randperm(self._used, generator=generator)]
