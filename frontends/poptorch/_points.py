"""Ops on clouds of points, for graph networks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from poptorch._options.store import require


def fps(src: torch.Tensor, ptr: Sequence[int], ratio: float = 0.5, random_start: bool = False) -> torch.Tensor:
    """Return the indices of a share of each cloud's points, each the farthest from those chosen before it.

    Cloud i is `src[ptr[i] : ptr[i + 1]]`. It starts from its first point, or from a random one.
    """
    require(src.dim() == 2, f"fps takes points as [count, coordinates], not {list(src.shape)}.")
    bounds = list(itertools.pairwise(map(int, ptr)))
    is_partition = bounds and bounds[0][0] == 0 and bounds[-1][1] == len(src) and all(a <= b for a, b in bounds)
    require(is_partition, f"ptr must rise from 0 to the number of points, {len(src)}, but is {ptr}.")
    require(0 < ratio <= 1, f"The ratio must be above 0 and at most 1, but is {ratio}.")
    chosen = []
    for start, stop in ((start, stop) for start, stop in bounds if start < stop):
        cloud, distances = src[start:stop].detach(), torch.full((stop - start,), math.inf)
        index = torch.randint(stop - start, (1,)) if random_start else torch.zeros(1, dtype=torch.long)
        for _ in range(math.ceil((stop - start) * ratio)):
            chosen.append(index + start)
            distances = torch.minimum(distances, (cloud - cloud[index]).square().sum(1))
            index = distances.argmax(0, keepdim=True)
    return torch.cat(chosen)


def nearest(
    x: torch.Tensor,
    y: torch.Tensor,
    batch_x: Sequence[int] | torch.Tensor | None = None,
    batch_y: Sequence[int] | torch.Tensor | None = None,
) -> torch.Tensor:
    """Return for each point of `x` the index of the nearest point of `y` that has the same number in its batch."""
    x, y = x.reshape(len(x), 1, -1), y.reshape(1, len(y), -1)
    own_x, own_y = (torch.zeros(1) if batch is None else torch.as_tensor(batch) for batch in (batch_x, batch_y))
    return torch.where(own_x[:, None] == own_y, (x - y).square().sum(2), math.inf).argmin(1)
