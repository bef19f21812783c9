"""The DataLoader whose batches are what one call of an executor takes."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch.utils.data

from poptorch._data.background import AsynchronousDataAccessor
from poptorch._data.partition import Partition
from poptorch._data.rebatching import grouped, rebatched
from poptorch._options.store import count, member, require
from poptorch.enums import DataLoaderMode
from poptorch.options import Options


class DataLoader(torch.utils.data.DataLoader):
    """Yields `batch_size` samples for each micro-batch, replica and device iteration of `options`.

    Args:
        auto_distributed_partitioning: with several processes, load only this one's part of the dataset. Shuffling then
            needs `Options.randomSeed`.
        mode: Async loads in another process. AsyncRebatched does so in pieces of `rebatched_worker_size` samples.
        async_options: arguments for the AsynchronousDataAccessor.
        batch_sampler: gives the indices of each micro-batch.

    The other arguments are those of PyTorch's DataLoader.
    """

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Mapping[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Any = None,
        **kwargs: Any,
    ) -> None:
        require(isinstance(options, Options), f"The first argument must be poptorch.Options, not {options!r}.")
        member(mode, DataLoaderMode)
        options._freeze()
        self._options, self._drops_last, self._accessor = options, drop_last, None
        self._combined_size = self._rebatches = self._groups = None
        if batch_sampler is not None:
            self._groups, kwargs["batch_sampler"], drop_last = options._micro_batches, batch_sampler, False
        elif batch_size is None:
            drop_last = False
        else:
            self._combined_size = count(batch_size, "batch_size") * options._micro_batches
            if mode is DataLoaderMode.AsyncRebatched:
                self._rebatches, drop_last = self._combined_size, False
                batch_size = count(rebatched_worker_size or batch_size, "rebatched_worker_size")
            else:
                batch_size = self._combined_size
        if auto_distributed_partitioning and options.Distributed.numProcesses > 1:
            key = "sampler" if batch_sampler is None else "batch_sampler"
            kwargs[key], shuffle = self._partition(dataset, kwargs.get(key), bool(shuffle)), None
        persists = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            num_workers=num_workers,
            drop_last=drop_last,
            persistent_workers=persists,
            **kwargs,
        )
        if mode is not DataLoaderMode.Sync:
            self._accessor = AsynchronousDataAccessor(copy.copy(self), **(async_options or {}))

    @property
    def combinedBatchSize(self) -> int | None:
        """The number of samples in a batch, or None without a `batch_size` or with a `batch_sampler`."""
        return self._combined_size

    @property
    def options(self) -> Options:
        """The options that the loader was made with."""
        return self._options

    def terminate(self) -> None:
        """End the loading process, if there is one."""
        if self._accessor is not None:
            self._accessor.terminate()

    def __iter__(self) -> Iterator[Any]:
        if self._accessor is not None:
            return (batch for batch in self._accessor)
        if self._groups:
            return grouped(super().__iter__(), self._groups, self._drops_last)
        if self._rebatches:
            return rebatched(super().__iter__(), self._rebatches, self._drops_last)
        return super().__iter__()

    def __len__(self) -> int:
        if self._rebatches:
            source: Any = self.dataset if isinstance(self.dataset, torch.utils.data.IterableDataset) else self.sampler
            total, size = len(source), self._rebatches
        else:
            total, size = super().__len__(), self._groups or 1
        return total // size if self._drops_last else -(-total // size)

    def _partition(self, dataset: Any, sampler: Any, shuffle: bool) -> Partition:
        options = self._options
        require(
            not isinstance(dataset, torch.utils.data.IterableDataset),
            "auto_distributed_partitioning not supported for IterableDataset: let the dataset yield this process's "
            "part, and pass auto_distributed_partitioning=False.",
        )
        require(
            not shuffle or options.exists("random_seed"),
            "When using auto_distributed_partitioning you must set poptorch.Options.randomSeed() to ensure that "
            "tensors are in the same order in all processes.",
        )
        return Partition(
            range(len(dataset)) if sampler is None else sampler,
            options.Distributed.processId,
            options.Distributed.numProcesses,
            (self._groups or self._combined_size or 1) if self._drops_last else None,
            options.random_seed if shuffle else None,
        )
