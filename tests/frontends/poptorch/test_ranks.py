"""Jobs of several ranks: the same bits, an exact resume, and instances with data of their own."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import popdist.poptorch
import poprep
import poptorch
from poprep.testing import assert_same_on_ranks, replica_values, run_on_ranks
from tests.frontends.poptorch.support import Classifier, batch, replicated, step_in_pytorch


class Grouped(Classifier):
    def __init__(self):
        super().__init__(dropout=0.3)
        self.offsets = nn.Parameter(torch.randn(2, 3))

    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x) + self.offsets, labels)


def train(steps, folder=None):
    """Dropout, sharded weights and state, and a grouped weight. With a folder, go on from its checkpoint."""
    model, options = Grouped(), replicated(4, accumulation=2).randomSeed(7)
    sharded = poptorch.TensorLocationSettings().useReplicatedTensorSharding().minElementsForReplicatedTensorSharding(8)
    options.TensorLocations.setOptimizerLocation(sharded).setWeightLocation(sharded)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.05)
    executor = poptorch.trainingModel(model, options, optimizer)
    executor.offsets.replicaGrouping(poptorch.CommGroupType.Orthogonal, 2, poptorch.VariableRetrievalMode.OnePerGroup)
    executor.compile(*batch(16))
    manager = folder and poprep.CheckpointManager(folder)
    first, _ = (manager and manager.restore(executor)) or (0, None)
    losses = [executor(*batch(16, seed=step)).numpy() for step in range(first, steps)]
    if manager:
        manager.save(executor, steps)
    assert replica_values(executor, "Accl1___hidden.weight").shape == (4, 12)
    state = model.state_dict() | optimizer.state_dict()["ipu_state"]
    return {"loss": losses[-1], **{name: x.numpy() for name, x in state.items()}}


def test_the_same_bits_on_1_2_and_4_ranks():
    result = assert_same_on_ranks(train, (1, 2, 4), 3, timeout=280)
    assert not np.allclose(result["offsets"], Grouped().offsets.detach(), atol=0.01)


def test_a_resume_on_another_number_of_ranks_is_exact(tmp_path):
    run_on_ranks(train, 2, 2, tmp_path, timeout=280)
    np.testing.assert_equal(train(4, tmp_path), train(4))


def train_as_instance():
    model, options = Classifier(), popdist.poptorch.Options()
    executor = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.5))
    seen = []
    for x, labels in poptorch.DataLoader(options, torch.utils.data.TensorDataset(*batch(16)), batch_size=2):
        assert executor(x, labels).shape == (2,)
        seen.append((x, labels))
    return seen, model.state_dict()


def test_poprun_s_instances_load_different_data_and_share_their_gradients():
    (first, weights), (second, others) = run_on_ranks(train_as_instance, 2, launcher="poprun", replicas=4, timeout=280)
    assert torch.equal(torch.cat([x for parts in zip(first, second) for x, _ in parts]), batch(16)[0])
    reference = Classifier()
    for parts in zip(first, second):
        step_in_pytorch(reference, torch.optim.SGD(reference.parameters(), lr=0.5), list(map(torch.cat, zip(*parts))))
    torch.testing.assert_close(weights, reference.state_dict())
    torch.testing.assert_close(weights, others, rtol=0, atol=0)


def validate_as_instance():
    norm = torch.nn.BatchNorm1d(1, eps=1e-9).eval()
    norm.running_mean.fill_(popdist.getInstanceIndex())  # As training on its own data leaves it.
    return poptorch.inferenceModel(norm, popdist.poptorch.Options())(torch.ones(1, 1)).item()


def test_each_instance_validates_with_its_own_batch_norm_statistics():
    assert run_on_ranks(validate_as_instance, 2, launcher="poprun", replicas=2, timeout=280) == [1, 0]
