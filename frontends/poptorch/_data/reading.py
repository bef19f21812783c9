"""Reading an epoch's batches from any place in it, through a DataLoader of PyTorch's that is private to the reader."""

from __future__ import annotations

import functools
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, TensorDataset, default_collate, get_worker_info

from poptorch._data.order import chunks
from poptorch._data.plan import Place, Plan
from poptorch._data.randomness import derived, isolated, seed_globals, seeded
from poptorch._data.rebatching import joined, rebatched
from poptorch.poptorch_core import Error

_NEVER_RANDOM = (TensorDataset, torch.Tensor, list, tuple, range)


class Reader:
    """Yields each batch with the place after it. Each iteration is an epoch, and the first starts at `place`."""

    def __init__(self, plan: Plan, place: Place, collate: Callable[..., Any], settings: dict[str, Any]) -> None:
        """`settings` are for PyTorch's DataLoader."""
        self.plan, self.place = plan, place
        self._tasks, self._stream = _Tasks(plan, place), _Stream(plan, place)
        # Seeding and restoring the generators takes longer than loading a small batch of plain tensors.
        self._may_draw = (
            type(plan.dataset) not in _NEVER_RANDOM or collate is not default_collate or plan.items != "sample"
        )
        start = functools.partial(_start_worker, plan.dataset, settings["worker_init_fn"])
        settings = settings | {"worker_init_fn": start}
        if plan.order == "stream":
            is_pipe = isinstance(plan.dataset, IterDataPipe)  # PyTorch seeds and shards those, if it sees them.
            self._loader = DataLoader(
                plan.dataset if is_pipe else self._stream,
                None if plan.items == "batch" else plan.piece or plan.split.local_size,
                collate_fn=collate,
                drop_last=plan.last == "drop" and plan.items != "batch" and not plan.piece,
                **settings,
            )
        else:
            self._loader = DataLoader(
                _Fetcher(plan, collate, self._may_draw), None, sampler=self._tasks, collate_fn=_same, **settings
            )

    def __iter__(self) -> Iterator[tuple[Place, Any]]:
        place, self.place = self.place, self.place.next_epoch()
        plan, self._tasks.place, self._stream.place = self.plan, place, place
        with seeded(derived(place.seed, place.epoch, plan.process, "workers")):
            batches: Iterator[Any] = iter(self._loader)
        if self._may_draw and not self._loader.num_workers:
            batches = isolated(batches, derived(place.seed, place.epoch, plan.process))
        if plan.items == "micro-batch":
            batches = map(joined, chunks(batches, plan.split.local_size))
        elif plan.piece:
            batches = rebatched(batches, plan.split.local_size, plan.last == "drop")
        if plan.order == "stream":
            batches = itertools.islice(batches, place.batches, None)
        for count, batch in enumerate(batches, place.batches + 1):
            yield replace(place, batches=count, checksum=self._tasks.checksum), batch


@dataclass(frozen=True)
class _Task:
    """Items to load and collate, each with its position in the epoch and whether it is real, not padding."""

    seed: int
    entries: list[tuple[int, Any, bool]]


class _Tasks:
    """The private loader's sampler."""

    def __init__(self, plan: Plan, place: Place) -> None:
        self.plan, self.place, self.checksum = plan, place, -1

    def __iter__(self) -> Iterator[_Task]:
        return self._from(self.place)

    def _from(self, place: Place) -> Iterator[_Task]:
        plan, size = self.plan, self.plan.split.global_size
        seed = derived(place.seed, place.epoch, plan.process)
        for number, items in enumerate(plan.global_batches(place)):
            if number == 0 and plan.order == "sampler":
                self._check(items, place)
            if number < place.batches or (len(items) < size and plan.last == "drop"):
                continue
            places = plan.split.places(size if plan.last == "pad" else len(items))
            entries = [(number * size + i, items[i % len(items)], i < len(items)) for i in places]
            for piece in chunks(entries, 1 if plan.items == "micro-batch" else plan.piece or size):
                yield _Task(seed, piece)

    def _check(self, items: list[Any], place: Place) -> None:
        self.checksum = zlib.crc32(re.sub("0x[0-9a-f]+", "", repr(items)).encode())  # Without objects' addresses.
        if place.checksum not in (-1, self.checksum):
            raise Error(
                f"The loader cannot go on after batch {place.batches} of epoch {place.epoch}, because its sampler "
                "gives another order than when the state was saved. Let the order depend only on the sampler's "
                f"`set_epoch` and on the global random generators, or call loader.set_epoch({place.epoch + 1})."
            )


class _Fetcher(torch.utils.data.Dataset):
    """Loads a task. Random transforms depend on a sample's position, and not on the process that loads it."""

    def __init__(self, plan: Plan, collate: Callable[..., Any], may_draw: bool) -> None:
        self.dataset, self.items, self.collate, self.masks = plan.dataset, plan.items, collate, plan.last == "pad"
        self.micro_batch, self.may_draw = plan.split.micro_batch, may_draw

    def __getitem__(self, task: _Task) -> Any:
        positions, items, real = zip(*task.entries)
        if self.items == "sample" and type(self.dataset) not in _NEVER_RANDOM:
            samples = []
            for _, entries in itertools.groupby(task.entries, lambda entry: entry[0] // self.micro_batch):
                positions, items, _ = zip(*entries)
                seed_globals(derived(task.seed, positions[0]))
                samples += self._samples(items)
        else:
            if self.may_draw:
                seed_globals(derived(task.seed, positions[0]))
            if self.items == "batch":
                return self.collate(self.dataset[items[0]])
            samples = self._samples(items if self.items == "sample" else items[0])
        batch = self.collate(samples)
        return (batch, torch.tensor(real)) if self.masks else batch

    def _samples(self, indices: Any) -> Any:
        if load := getattr(self.dataset, "__getitems__", None):
            return load(list(indices))
        return [self.dataset[index] for index in indices]


class _Stream(IterableDataset):
    """Seeds each epoch of an IterableDataset, which PyTorch does not do in workers that persist."""

    def __init__(self, plan: Plan, place: Place) -> None:
        self.dataset, self.process, self.place = plan.dataset, plan.process, place

    def __iter__(self) -> Iterator[Any]:
        place, self.place = self.place, self.place.next_epoch()
        return self._samples(place)

    def _samples(self, place: Place) -> Iterator[Any]:
        worker = get_worker_info()
        seed_globals(derived(place.seed, place.epoch, self.process, worker.id if worker else 0))
        yield from self.dataset


def _start_worker(dataset: Any, start: Callable[[int], None] | None, worker: int) -> None:
    object.__setattr__(get_worker_info(), "dataset", dataset)  # Programs expect their own dataset there.
    if start:
        start(worker)


def _same(batch: Any) -> Any:
    return batch
