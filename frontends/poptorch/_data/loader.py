"""The DataLoader whose batches are what one call of an executor takes."""

from __future__ import annotations

import multiprocessing
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch.utils.data

from poprep.job.instances import runs_as_instances
from poptorch._data.background import AsynchronousDataAccessor
from poptorch._data.order import attribute_of
from poptorch._data.plan import Place, planned
from poptorch._data.randomness import derived, seeded
from poptorch._data.reading import Reader
from poptorch._options.store import count, member, require
from poptorch.enums import DataLoaderMode
from poptorch.options import Options
from poptorch.poptorch_core import Error

_WORKER_SETTINGS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn", "multiprocessing_context"),
    *("timeout", "pin_memory"),
)
_NO_SEED = -1
# A program that makes a new loader for each epoch expects a new order, although the options have the same seed.
_loaders_made: weakref.WeakKeyDictionary[Options, Counter[tuple[str, int]]] = weakref.WeakKeyDictionary()


class DataLoader(torch.utils.data.DataLoader):
    """Yields `batch_size` samples for each micro-batch, replica and device iteration of `options`.

    A replica gets the same samples on any number of instances. `state_dict` holds the place in the epoch.

    Args:
        auto_distributed_partitioning: with several processes, load only this one's part of each batch. Shuffling then
            needs `Options.randomSeed`.
        mode: Async loads in another process. AsyncRebatched does so in pieces of `rebatched_worker_size` samples.
        async_options: arguments for the AsynchronousDataAccessor.
        batch_sampler: gives the indices of each micro-batch.
        pad_last: fill up the last batch rather than drop it, and yield `(batch, mask)`. The mask is False for padding.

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
        *,
        pad_last: bool = False,
        **kwargs: Any,
    ) -> None:
        require(isinstance(options, Options), f"The first argument must be poptorch.Options, not {options!r}.")
        member(mode, DataLoaderMode)
        options._freeze()
        self._options, self._partitions = options, auto_distributed_partitioning
        self._combined_batch_size = None
        if batch_sampler is None and batch_size is not None:
            batch_size = self._combined_batch_size = count(batch_size, "batch_size") * options._micro_batches
        if num_workers > 0 and sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
            kwargs.setdefault("multiprocessing_context", "fork")  # The default until Python 3.14.
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            drop_last=drop_last and not pad_last and self._combined_batch_size is not None,
            persistent_workers=num_workers > 0 if persistent_workers is None else persistent_workers,
            **kwargs,
        )
        last = "pad" if pad_last else "drop" if drop_last else "keep"
        self._plan = planned(
            options,
            self.dataset,
            self.batch_size,
            bool(shuffle),
            kwargs.get("sampler"),
            batch_sampler,
            self._partitions,
            last,
        )
        if mode is DataLoaderMode.AsyncRebatched and self._plan.items == "sample":
            # Each worker of a stream ends with a short batch, and rebatching joins those.
            piece = rebatched_worker_size or (batch_size if self._plan.order == "stream" else None)
            self._plan = replace(self._plan, piece=piece and count(piece, "rebatched_worker_size"))
        self._async_options = None if mode is DataLoaderMode.Sync else dict(async_options or {})
        self._own_seed = self._fixed_seed()
        self._place = Place(self._first_seed())
        self._has_begun = False  # If an epoch has begun and is left early, the next iteration is the next epoch.
        self._was_loaded = self._is_read_elsewhere = False
        self._source: Any = None
        self._source_place: Place | None = None
        self._latest: object = None  # Of several iterations at once, only the latest moves the place.
        self._seen_epoch = self._sampler_epoch()
        if self._async_options is not None:
            self._seek(self._current_place())

    @property
    def combinedBatchSize(self) -> int | None:
        """The number of samples in a batch, or None without a `batch_size` or with a `batch_sampler`."""
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        """The options that the loader was made with."""
        return self._options

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration that epoch, counted from 0, and tell the sampler or IterableDataset if it listens.

        After `load_state_dict`, setting the epoch of that state keeps the place in it.
        """
        epoch = count(epoch, "epoch", least=0)
        if not self._was_loaded or epoch != self._place.epoch:
            seed = self._place.seed if self._own_seed is None else self._own_seed
            self._move(Place(seed, epoch, sampler_epoch=epoch if self._listener else -1))

    def state_dict(self) -> dict[str, int | str]:
        """Return the place after the last batch yielded: "epoch", "batches" of it, and what fixes the order."""
        self._check_not_wrapped()
        return asdict(self._current_place()) | self._description()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration yield the rest of that epoch.

        Raises poptorch.Error if the state is from the middle of an epoch that had other batches.
        """
        self._check_not_wrapped()
        names, description = [field.name for field in fields(Place)], self._description()
        if missing := [name for name in (*names, *description) if name not in state]:
            raise Error(f"This is not the state of a poptorch.DataLoader: it lacks {', '.join(missing)}.")
        place = Place(*(int(state[name]) for name in names))
        changes = [f"{key} was {state[key]!r} and is {now!r}" for key, now in description.items() if state[key] != now]
        if changes and place.batches:
            raise Error(
                f"The loader cannot go on after batch {place.batches} of epoch {place.epoch}: {', '.join(changes)}. "
                f"Make it as it was, or leave its state out and call loader.set_epoch({place.epoch})."
            )
        self._move(place)
        self._own_seed, self._was_loaded = place.seed, True

    def terminate(self) -> None:
        """End the loading process, if there is one."""
        if isinstance(self._source, AsynchronousDataAccessor):
            self._source.terminate()

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self, self._batches())

    def __len__(self) -> int:
        return len(self._plan)

    def _batches(self) -> Iterator[Any]:
        if self._has_begun:
            self._place, self._has_begun = self._place.next_epoch(), False
        place = self._current_place()
        self._has_begun, self._was_loaded = True, False
        self._latest = this = object()
        self._seek(place)
        self._source_place = place.next_epoch()
        for after, batch in self._source:
            if self._latest is this:
                self._place, self._seen_epoch = after, self._sampler_epoch()
            yield batch
        if self._latest is this:
            self._place, self._has_begun = place.next_epoch(), False

    def _seek(self, place: Place) -> None:
        """Make the source's next iteration start at `place`."""
        if place == self._source_place:
            return
        if isinstance(self._source, Reader) and self._plan.order != "stream":
            self._source.place = place
        else:  # Other processes have read ahead, or hold a copy of the sampler or stream.
            self.terminate()
            settings = {name: getattr(self, name) for name in _WORKER_SETTINGS}
            self._source = Reader(self._plan, place, self.collate_fn, settings)
            if self._async_options is not None:
                options = dict(self._async_options)
                if size := options.pop("rebatched_size", None):
                    require(size == self.batch_size, "For rebatched_size, use mode=DataLoaderMode.AsyncRebatched.")
                with seeded(place.seed):
                    self._source = AsynchronousDataAccessor(self._source, **options)
        self._source_place = place

    def _move(self, place: Place) -> None:
        self._place, self._has_begun, self._was_loaded, self._latest = place, False, False, None
        if self._listener and place.sampler_epoch >= 0:
            self._listener(place.sampler_epoch)
        self._seen_epoch = self._sampler_epoch()

    @property
    def _listener(self) -> Any:
        """The `set_epoch` of the program's sampler or IterableDataset, or None."""
        return attribute_of(self.dataset if self._plan.order == "stream" else self._plan.sampler, "set_epoch")

    def _sampler_epoch(self) -> int | None:
        """The sampler's own epoch, which the program may set directly, and which some samplers count up."""
        epoch: Any = getattr(getattr(self._listener, "__self__", None), "epoch", None)
        return int(epoch) if hasattr(epoch, "__index__") else None

    def _current_place(self) -> Place:
        if self._place.seed == _NO_SEED:  # Drawn as late as PyTorch does, since the program may still seed.
            self._place = replace(self._place, seed=self._drawn_seed())
        if (epoch := self._sampler_epoch()) is not None:
            if epoch != self._seen_epoch and (self._has_begun or self._place.batches):
                self._place, self._has_begun = self._place.next_epoch(), False
            if not self._place.batches:
                self._place = replace(self._place, sampler_epoch=epoch)
        return self._place

    def _drawn_seed(self) -> int:
        own = attribute_of(self._plan.sampler, "generator")
        generator = own if isinstance(own, torch.Generator) else self.generator
        return int(torch.empty((), dtype=torch.int64).random_(generator=generator))

    def _fixed_seed(self) -> int | None:
        """The seed, or None if it is to be drawn from a generator, as in PyTorch."""
        options, plan = self._options, self._plan
        if not self._partitions and options.Distributed.numProcesses > 1:
            return None
        has_generator = self.generator is not None or attribute_of(plan.sampler, "generator") is not None
        is_instance = options.Distributed.numProcesses > 1 or runs_as_instances()
        if options.exists("random_seed") and (is_instance or not has_generator):
            return derived(options.random_seed)
        return 0 if is_instance and plan.order != "shuffled" else None

    def _first_seed(self) -> int:
        if self._own_seed is None:
            return _NO_SEED
        made, kind = _loaders_made.setdefault(self._options, Counter()), (self._plan.order, self._samples())
        made[kind] += 1
        return self._own_seed if made[kind] == 1 else derived(self._own_seed, made[kind])

    def _samples(self) -> int:
        return len(self.dataset) if self._plan.order != "stream" and hasattr(self.dataset, "__len__") else -1

    def _description(self) -> dict[str, int | str]:
        """What must stay as it is for a place in an epoch to keep its meaning."""
        plan, processes = self._plan, self._options.Distributed.numProcesses
        is_apart = plan.split.instances != processes or plan.order == "contiguous"
        return {
            "order": f"{plan.order}, in {processes} parts" if is_apart else plan.order,
            "samples": self._samples(),
            "global_batch": plan.split.global_size,
            "last_batch": plan.last,
        }

    def _check_not_wrapped(self) -> None:
        if self._is_read_elsewhere:
            raise Error(
                "An AsynchronousDataAccessor reads a copy of this loader, so its place is unknown here. "
                "Give the loader mode=poptorch.DataLoaderMode.Async instead."
            )


@dataclass
class _Epoch:
    """An iterator with a length, as PyTorch's are."""

    loader: DataLoader
    batches: Iterator[Any]

    def __iter__(self) -> _Epoch:
        return self

    def __next__(self) -> Any:
        return next(self.batches)

    def __len__(self) -> int:
        return len(self.loader)
