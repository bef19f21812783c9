"""The DataLoader's order: the same on any number of instances, and from any place in an epoch."""

import itertools
import json
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

import popdist.poptorch
import poptorch
from poprep.testing import run_on_ranks
from poptorch import DataLoaderMode
from tests.frontends.poptorch.support import replicated

FORK = {"sharing_strategy": "Fork"}
WAYS = {
    "alone": {},
    "workers": {"num_workers": 2},
    "new workers": {"num_workers": 2, "persistent_workers": False},
    "async": {"mode": DataLoaderMode.Async, "async_options": FORK, "num_workers": 1},
    "rebatched": {"mode": DataLoaderMode.AsyncRebatched, "async_options": FORK, "rebatched_worker_size": 4},
}
ORDERS = {
    "sequential": lambda: {"batch_size": 2},
    "shuffled": lambda: {"batch_size": 2, "shuffle": True},
    "weighted": lambda: {"batch_size": 2, "sampler": WeightedRandomSampler(range(1, 54), 53)},
    "generator": lambda: {"batch_size": 2, "sampler": RandomSampler(range(53), generator=torch.Generator())},
    "batches": lambda: {"batch_sampler": BatchSampler(RandomSampler(range(53)), 2, drop_last=True)},
}


class Noisy:
    def __len__(self):
        return 53

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


class NoisyStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(6))


def job(instances, order, **how):
    """The loaders of 4 replicas, which accumulate 2 micro-batches of 2."""
    loaders = []
    for index in range(instances):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "4")
            patch.setenv("POPDIST_NUM_LOCAL_REPLICAS", str(4 // instances))
            patch.setenv("POPDIST_REPLICA_INDEX_OFFSET", str(4 // instances * index))
            options = popdist.poptorch.Options().randomSeed(3)
            options.Training.gradientAccumulation(2)
            torch.manual_seed(index)
            loaders.append(poptorch.DataLoader(options, Noisy(), **ORDERS[order](), **how))
    return loaders


def steps(loaders, epochs):
    """Yield global batches as [accumulation, replicas, micro-batch, features]."""
    for _ in range(epochs):
        for parts in zip(*loaders, strict=True):
            yield torch.cat([part.view(2, -1, 2, 4) for part in parts], 1).tolist()


@pytest.mark.parametrize(
    ("order", "way"), [*((x, "alone") for x in ORDERS), *(("shuffled", x) for x in list(WAYS)[1:])]
)
def test_a_job_goes_on_from_the_middle_of_an_epoch_on_other_instances(order, way):
    unbroken, first = list(steps(job(1, order), 3)), job(2, order, **WAYS[way])
    assert len(unbroken) == 9 and unbroken[:3] != unbroken[3:6]
    assert list(itertools.islice(steps(first, 3), 4)) == unbroken[:4]
    state = json.loads(json.dumps(first[0].state_dict()))
    assert state == first[1].state_dict()
    for instances in (1, 4):
        resumed = job(instances, order, **WAYS[way])
        for loader in resumed:
            loader.load_state_dict(state)
            loader.set_epoch(1)
        assert list(steps(resumed, 2)) == unbroken[4:]


def test_replicas_take_consecutive_samples_with_noise_of_their_own():
    samples = torch.tensor(list(steps(job(2, "sequential"), 1))).flatten(0, 3)
    assert samples[:, 0].tolist() == list(range(48)) and len(samples[:, 1:].unique()) == 48 * 3


@pytest.mark.parametrize("way", ["alone", "async"])
def test_set_epoch_gives_that_epoch_s_order(way):
    unbroken, loaders = list(steps(job(1, "shuffled"), 3)), job(1, "shuffled", **WAYS[way])
    for epoch in (2, 0, 0, 1):
        loaders[0].set_epoch(epoch)
        assert list(steps(loaders, 1)) == unbroken[3 * epoch : 3 * epoch + 3]


@pytest.mark.parametrize("way", WAYS)
def test_a_stream_resumes(way):
    loader, resumed = (poptorch.DataLoader(replicated(2), NoisyStream(), **WAYS[way]) for _ in range(2))
    first, second = torch.cat(list(loader)), iter(loader)
    assert not torch.equal(next(second), first[:2])
    resumed.load_state_dict(loader.state_dict())
    assert torch.equal(torch.cat([*resumed, *resumed]), torch.cat([*second, *loader]))


class Counting(DistributedSampler):
    def __iter__(self):
        order = super().__iter__()
        self.epoch += 1
        return order


@pytest.mark.parametrize(
    ("kind", "way"), [(DistributedSampler, "alone"), (DistributedSampler, "async"), (Counting, "alone")]
)
def test_a_sampler_s_own_epoch_is_followed_and_restored(kind, way):
    loader, resumed = (
        poptorch.DataLoader(replicated(), range(9), sampler=kind(range(9), 1, 0), **WAYS[way]) for _ in "ab"
    )
    reference = DistributedSampler(range(9), 1, 0)
    for sampler in (reference, loader.sampler):
        sampler.set_epoch(5)
    head = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat([head, *resumed]).tolist() == list(reference)


def test_a_place_that_has_lost_its_meaning_is_refused():
    loader = poptorch.DataLoader(replicated(2), range(8), sampler=[0, 1, 2, 3])
    next(iter(loader))
    with pytest.raises(poptorch.Error, match="global_batch was 2 and is 4"):
        poptorch.DataLoader(replicated(4), range(8), sampler=[0, 1, 2, 3]).load_state_dict(loader.state_dict())
    other = poptorch.DataLoader(replicated(2), range(8), sampler=[3, 2, 1, 0])
    other.load_state_dict(loader.state_dict())
    with pytest.raises(poptorch.Error, match="another order"):
        list(other)
    other.set_epoch(1)
    assert torch.cat(list(other)).tolist() == [3, 2, 1, 0]
    with pytest.raises(poptorch.Error, match="lacks seed"):
        other.load_state_dict({"epoch": 1})
    poptorch.AsynchronousDataAccessor(other, **FORK).terminate()
    with pytest.raises(poptorch.Error, match="reads a copy"):
        other.state_dict()


def test_loading_leaves_the_program_s_generators_alone():
    def draws(loaders):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        list(map(list, loaders))
        return Noisy()[0].tolist()

    assert draws(job(1, "weighted")) == draws([])


@pytest.mark.parametrize("seeded", [True, False])
def test_a_new_loader_for_each_epoch_shuffles_anew(seeded):
    options = replicated().randomSeed(0) if seeded else replicated()
    first, second = (torch.cat(list(poptorch.DataLoader(options, range(30), shuffle=True))) for _ in range(2))
    assert not torch.equal(first, second)


def test_workers_see_the_program_s_dataset():
    def start(worker):
        torch.utils.data.get_worker_info().dataset[0] = 7

    assert torch.cat(list(poptorch.DataLoader(replicated(), [0, 1], num_workers=1, worker_init_fn=start))).tolist() == [
        7,
        1,
    ]


class Regression(torch.nn.Linear):
    def forward(self, x):
        return poptorch.identity_loss((super().forward(x[:, 1:]) - x[:, :1]).square(), "mean")


def train():
    options = popdist.poptorch.Options().randomSeed(1).deviceIterations(2)
    options.Training.gradientAccumulation(2)
    model = Regression(3, 1)
    executor = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.01))
    for x in poptorch.DataLoader(
        options, Noisy(), shuffle=True, num_workers=int(os.environ["POPDIST_NUM_LOCAL_REPLICAS"]) // 4
    ):
        executor(x)
    return model.weight.tolist()


def test_a_poprun_job_has_the_same_bits_on_any_number_of_instances():
    one, two = (run_on_ranks(train, instances, launcher="poprun", replicas=4, timeout=280) for instances in (1, 2))
    assert two == one * 2
