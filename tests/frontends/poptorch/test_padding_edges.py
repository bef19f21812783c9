"""poptorch_geometric's loaders point padding edges one past the last node when a batch is full of nodes."""

import pytest
import torch

import poptorch

LAYER = """
def forward(self, x, edges):
    messages = (x * self.weight).index_select(0, edges[0]) * x[:, :1][edges[1]]
    y = torch.zeros_like(x).scatter_add(0, edges[1, :, None].expand_as(messages), messages)
    return y, poptorch.identity_loss(y, "sum") if self.training else None
"""


def step(module, edges):
    """One step of a layer whose code is in `module`. Return its output and its new weight."""
    scope = {"__name__": module, "torch": torch, "poptorch": poptorch}
    exec(LAYER, scope)
    model = type("Layer", (torch.nn.Module,), {"forward": scope["forward"]})()
    model.weight = torch.nn.Parameter(torch.ones(()))
    train = poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), 1.0))
    y, _ = train(torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor(edges))
    return y.flatten().tolist(), model.weight.item()


def test_padding_edges_change_nothing():
    assert step("torch_geometric.nn", [[0, 1, 3], [1, 2, 3]]) == ([0, 2, 6], -7)


@pytest.mark.parametrize(("module", "index"), [("torch_geometric.nn", 4), ("model", 3)])
def test_other_indices_past_the_end_are_refused(module, index):
    with pytest.raises(poptorch.Error, match=f"The index {index} is out of range"):
        step(module, [[0, 1, index], [1, 2, index]])
