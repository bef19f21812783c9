"""The DataLoader: its batches, each process's part, and loading in the background."""

import gc
import multiprocessing

import pytest
import torch

import poptorch
from poptorch import DataLoaderMode
from tests.frontends.poptorch.support import replicated

FORK = {"sharing_strategy": poptorch.SharingStrategy.Fork}


def lists(loader):
    return [batch.tolist() for batch in loader]


def part(index, processes, seed=None):
    options = replicated(2)
    options.Distributed.configureProcessId(index, processes)
    return options if seed is None else options.randomSeed(seed)


@pytest.mark.parametrize("mode", DataLoaderMode)
@pytest.mark.parametrize("drop_last", [True, False])
def test_a_batch_is_what_one_call_takes(mode, drop_last):
    samples = [{"x": torch.tensor(i), "name": str(i)} for i in range(27)]
    loader = poptorch.DataLoader(
        replicated(2, accumulation=3),
        samples,
        2,
        drop_last=drop_last,
        mode=mode,
        async_options=FORK,
        rebatched_worker_size=5,
    )
    expected = [list(range(12)), list(range(12, 24)), [24, 25, 26]][: 3 - drop_last]
    assert (loader.combinedBatchSize, len(loader)) == (12, len(expected))
    next(iter(loader))  # An epoch that is left early must not disturb the next.
    for _ in range(2):
        assert [(x["x"].tolist(), x["name"]) for x in loader] == [(ids, list(map(str, ids))) for ids in expected]


def test_a_batch_sampler_gives_the_micro_batches():
    loader = poptorch.DataLoader(replicated(2), range(9), batch_sampler=[[8, 0], [3, 1], [2, 2], [4, 5], [6, 7]])
    assert lists(loader) == [[8, 0, 3, 1], [2, 2, 4, 5]] and len(loader) == 2


def test_processes_placed_by_hand_take_contiguous_parts_of_unshuffled_data():
    assert [lists(poptorch.DataLoader(part(i, 2), range(7))) for i in range(2)] == [[[0, 1]], [[2, 3]]]


def test_a_short_last_batch_is_shared_out():
    loaders = [poptorch.DataLoader(part(i, 2), range(7), drop_last=False) for i in range(2)]
    assert list(map(lists, loaders)) == [[[0, 1], [4, 5]], [[2, 3], [6]]]
    assert [len(poptorch.DataLoader(part(i, 2), range(5), drop_last=False)) for i in range(2)] == [2, 1]


def test_a_distributed_sampler_s_part_is_not_divided_again():
    samplers = [torch.utils.data.DistributedSampler(range(8), 2, i, shuffle=False) for i in range(2)]
    loaders = [poptorch.DataLoader(part(i, 2), range(8), sampler=samplers[i]) for i in range(2)]
    assert list(map(lists, loaders)) == [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]
    with pytest.raises(AssertionError, match="among 2 processes, but there are 4"):
        poptorch.DataLoader(part(0, 4), range(8), sampler=samplers[0])


@pytest.mark.parametrize("instances", [1, 2, 4])
@pytest.mark.parametrize("length", [3, 16, 21])
def test_padding_lets_evaluation_count_each_sample_once(instances, length):
    counted = []
    for index in range(instances):
        options = replicated(4 // instances, iterations=2)
        options.Distributed.configureProcessId(index, instances)
        loader = poptorch.DataLoader(options, range(length), pad_last=True)
        batches = list(loader)
        assert [len(batch) for batch, _ in batches] == [8 // instances] * -(-length // 8) and len(batches) == len(
            loader
        )
        counted += [x for batch, mask in batches for x in batch[mask].tolist()]
    assert sorted(counted) == list(range(length))


def test_rebatching_collates_a_whole_batch_unless_it_is_given_a_size():
    def widths(**size):
        how = {"mode": DataLoaderMode.AsyncRebatched, "async_options": {"sharing_strategy": "Fork"}, **size}
        loader = poptorch.DataLoader(replicated(3), range(3), collate_fn=lambda x: torch.full([len(x)], len(x)), **how)
        return loader._combined_batch_size, lists(loader)

    assert (widths(), widths(rebatched_worker_size=2)) == ((3, [[3, 3, 3]]), (3, [[2, 2, 1]]))


def test_shuffled_parts_do_not_overlap_and_reach_the_remainder():
    loaders = [poptorch.DataLoader(part(i, 3, seed=5), range(23), shuffle=True) for i in range(3)]
    first, second = ([x for loader in loaders for batch in lists(loader) for x in batch] for _ in range(2))
    assert len(set(first)) == len(set(second)) == 18 and set(first + second) == set(range(23))
    with pytest.raises(AssertionError, match="randomSeed"):
        poptorch.DataLoader(part(0, 3), range(23), shuffle=True)


def test_a_worker_s_failure_is_raised_with_its_cause():
    accessor = poptorch.AsynchronousDataAccessor(map(lambda x: 1 // x, [1, 0]), **FORK)  # noqa: C417
    assert next(accessor) == 1
    with pytest.raises(poptorch.Error, match="ZeroDivisionError"):
        next(accessor)


def test_the_worker_ends_with_its_loader():
    gc.collect()
    loader = poptorch.DataLoader(replicated(), range(9), mode=DataLoaderMode.Async, async_options=FORK)
    assert len(multiprocessing.active_children()) == 1
    del loader
    assert not multiprocessing.active_children()


def test_pad_last_refuses_a_batch_sampler_and_gives_the_remedy():
    with pytest.raises(AssertionError, match=r"pad_last needs a batch_size.*the loader divides the data itself\.$"):
        poptorch.DataLoader(poptorch.Options(), range(4), batch_sampler=[[0, 1], [2, 3]], pad_last=True)
