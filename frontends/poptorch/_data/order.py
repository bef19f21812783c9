"""The order of an epoch, which is the same on all instances, and each instance's part of it.

An item is the index of a sample, or what a batch sampler gives for a micro-batch. A global batch is the items that all
instances together take in one call.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from poptorch._data.randomness import derived, isolated


@dataclass(frozen=True)
class Split:
    """A global batch is [steps, instances, an instance's replicas, micro-batch], and this is instance `index`."""

    steps: int
    """Device iterations times accumulation."""
    replicas: int
    micro_batch: int
    instances: int
    index: int

    @property
    def local_size(self) -> int:
        return self.steps * self.replicas * self.micro_batch

    @property
    def global_size(self) -> int:
        return self.local_size * self.instances

    def places(self, size: int) -> Sequence[int]:
        """Where this instance's items are in a global batch of `size`. A short one is cut into near-equal parts."""
        if size < self.global_size or self.instances == 1:
            return range(*(-(-size * index // self.instances) for index in (self.index, self.index + 1)))
        width = self.replicas * self.micro_batch
        return [start + i for start in range(self.index * width, size, self.instances * width) for i in range(width)]


def shuffled(length: int, left_out: int, seed: int, epoch: int) -> list[int]:
    """Shuffle all indices but `left_out` of them. Indices take turns at being left out."""
    turns = torch.randperm(length, generator=torch.Generator().manual_seed(derived(seed, "turns")))
    kept = turns.roll(-epoch * left_out % max(length, 1))[left_out:]
    return kept[torch.randperm(len(kept), generator=torch.Generator().manual_seed(derived(seed, epoch)))].tolist()


def sampled(sampler: Any, size: int, seed: int, epoch: int) -> Iterator[list[Any]]:
    """Yield the sampler's items in lists of `size`. Its random numbers follow from `seed` and `epoch`."""
    if isinstance(generator := attribute_of(sampler, "generator"), torch.Generator):
        generator.manual_seed(derived(seed, epoch, "generator"))
    return isolated(chunks(sampler, size), derived(seed, epoch, "sampler"))


def chunks(items: Any, size: int) -> Iterator[list[Any]]:
    source = iter(items)
    while chunk := list(itertools.islice(source, size)):
        yield chunk


def attribute_of(sampler: Any, name: str) -> Any:
    """Return that attribute of the sampler, or of a sampler that it wraps, or None."""
    while sampler is not None and not hasattr(sampler, name):
        sampler = getattr(sampler, "sampler", None)
    return getattr(sampler, name, None)
