"""What a loader's arguments mean: which items make up each global batch of an epoch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import IterableDataset

from poprep.job.instances import runs_as_instances
from poptorch._data.order import Split, attribute_of, chunks, sampled, shuffled
from poptorch._options.groups import _DistributedOptions
from poptorch._options.store import require
from poptorch.options import Options


@dataclass(frozen=True)
class Place:
    """Everything that decides which batch comes next."""

    seed: int
    epoch: int = 0
    batches: int = 0
    """How many of the epoch have been yielded."""
    sampler_epoch: int = -1
    """What the sampler's own `set_epoch` was last given, if it has one."""
    checksum: int = -1
    """Of the first indices that the program's sampler gave in this epoch, if any are known."""

    def next_epoch(self) -> Place:
        return replace(self, epoch=self.epoch + 1, batches=0, checksum=-1)


@dataclass(frozen=True)
class Plan:
    """The batches that one instance's loader yields."""

    dataset: Any
    split: Split
    order: str
    """One of "sequential", "contiguous", "shuffled", "sampler", "distributed sampler" or "stream"."""
    sampler: Any
    items: str
    """An item of the order is a "sample", a "micro-batch" or a whole "batch"."""
    last: str
    """What happens to a short last batch: "drop", "keep" or "pad"."""
    piece: int | None
    """Workers load this many samples at a time, which are then joined."""
    process: int
    """Tells apart the random numbers of processes that each have an order of their own."""

    def __len__(self) -> int:
        split = self.split
        whole, rest = divmod(len(self.dataset if self.sampler is None else self.sampler), split.global_size)
        return whole + bool(rest and self.last != "drop" and (self.last == "pad" or split.places(rest)))

    def global_batches(self, place: Place) -> Iterator[list[Any]]:
        size = self.split.global_size
        if self.sampler is not None:
            return sampled(self.sampler, size, place.seed, place.epoch)
        length = len(self.dataset)
        if self.order == "shuffled":
            return chunks(shuffled(length, length % size if self.last == "drop" else 0, place.seed, place.epoch), size)
        if self.order == "contiguous":
            # Each process picks only its own places, so the others may hold anything.
            start, step = self.split.index * len(self) * self.split.local_size, self.split.local_size
            width = step // self.split.steps
            rows = chunks(range(start, start + len(self) * step), width)
            return chunks((item for row in rows for item in row * self.split.instances), size)
        return chunks(range(length), size)


def planned(
    options: Options,
    dataset: Any,
    batch_size: int | None,
    shuffle: bool,
    sampler: Any,
    batch_sampler: Any,
    partitions: bool,
    last: str,
) -> Plan:
    """Check a loader's arguments, and return their plan. `batch_size` is that of a whole call."""
    job = options.Distributed
    sampler = sampler if batch_sampler is None else batch_sampler
    items = "micro-batch" if batch_sampler is not None else "batch" if batch_size is None else "sample"
    splits = partitions and job.numProcesses > 1
    if isinstance(dataset, IterableDataset):
        order = "stream"
        require(
            not splits,
            "auto_distributed_partitioning not supported for IterableDataset: let the dataset yield this process's "
            "part, and pass auto_distributed_partitioning=False.",
        )
    elif (parts := attribute_of(sampler, "num_replicas") or attribute_of(sampler, "world_size") or 1) > 1:
        order = "distributed sampler"
        require(
            not splits or parts == job.numProcesses,
            f"The sampler divides the data among {parts} processes, but there are {job.numProcesses}. Leave the "
            "sampler out, as the loader divides the data itself, or pass auto_distributed_partitioning=False.",
        )
        splits = False
    elif sampler is not None:
        order = "sampler"
    elif shuffle:
        order = "shuffled"
        require(
            not splits or options.exists("random_seed"),
            "When using auto_distributed_partitioning you must set poptorch.Options.randomSeed() to ensure that "
            "tensors are in the same order in all processes.",
        )
    else:
        # PopTorch's tests place processes by hand, outside any job, and expect a contiguous part for each.
        is_by_hand = type(job) is _DistributedOptions and not runs_as_instances()
        order = "contiguous" if splits and is_by_hand and last == "drop" else "sequential"
    require(
        last != "pad" or (items == "sample" and order not in ("stream", "distributed sampler")),
        "pad_last needs a batch_size, and a dataset with indices. It works with neither a batch_sampler nor a "
        "DistributedSampler, which repeats samples. Leave those out: the loader divides the data itself.",
    )
    instances, index = (job.numProcesses, job.processId) if splits else (1, 0)
    micro_batches, replicas = (1, 1) if items == "batch" else (options._micro_batches, options._input_groups)
    micro_batch = batch_size // micro_batches if batch_size else 1
    split = Split(micro_batches // replicas, replicas, micro_batch, instances, index)
    return Plan(dataset, split, order, sampler, items, last, None, 0 if splits else job.processId)
