"""An index or a label is an error exactly where it is one in PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import poptorch
from tests.frontends.poptorch.support import Function, replicated

FUNCTIONS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "index": lambda x, i: x[i],
    "two indices": lambda x, i: x[i * 0, i],
    "index_put": lambda x, i: x.index_put((i,), x[:1]),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_fill": lambda x, i: x.index_fill(0, i, 7),
    "take": lambda x, i: x[0].take(i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(1, i[None], 7),
    "one_hot": lambda x, i: F.one_hot(i, 3) * x,
    "cross_entropy": lambda x, i: F.cross_entropy(x[:1], i, reduction="sum"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_indices_are_refused_where_pytorch_refuses_them(name):
    function, x = FUNCTIONS[name], torch.arange(9.0).reshape(3, 3)
    executor = poptorch.inferenceModel(Function(function))
    for index in torch.tensor([[3], [-1], [-4], [-100], [2]]):
        try:
            expected = function(x, index)
        except (IndexError, RuntimeError):
            with pytest.raises(poptorch.Error, match=f"{index.item()} is out of range"):
                executor(x, index)
        else:
            torch.testing.assert_close(executor(x, index), expected)


@pytest.mark.parametrize("function", [lambda x, i: x[i : i + 2], lambda x, i: x.narrow(0, i, 2)])
def test_a_slice_at_a_tensor_is_refused_where_pytorch_would_not_give_its_whole_length(function):
    x, executor = torch.arange(5.0), poptorch.inferenceModel(Function(function))
    for start in torch.arange(-7, 7):
        try:
            expected = function(x, start)
        except (IndexError, RuntimeError):
            expected = []
        if len(expected) == 2:
            assert executor(x, start).tolist() == expected.tolist()
        else:
            with pytest.raises(poptorch.Error, match="is out of range"):
                executor(x, start)


def test_a_count_or_a_mask_that_needs_more_room_is_refused():
    with pytest.raises(poptorch.Error, match="minlength"):
        poptorch.inferenceModel(Function(lambda x: x.bincount(minlength=2)))(torch.tensor([0, 2]))
    fill = poptorch.inferenceModel(Function(lambda x: x.masked_scatter(x > 0, x[:2] * 2)))
    assert fill(torch.tensor([1.0, 2, 0])).tolist() == [2, 4, 0]
    with pytest.raises(poptorch.Error, match="a value for each place"):
        fill(torch.ones(3))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 3)

    def forward(self, tokens, labels):
        return F.cross_entropy(self.table(tokens), labels)


def test_the_error_names_the_module_the_line_and_the_replica_and_the_step_is_undone():
    model = Tagger()
    before = model.table.weight.detach().clone()
    step = poptorch.trainingModel(model, replicated(4))
    with pytest.raises(poptorch.Error, match=r"index 4 .* 0 to 3.*'table.*test_index_ranges.py:\d+ on replica 2"):
        step(torch.tensor([0, 1, 4, 3]), torch.tensor([0, 1, 2, 0]))
    step.copyWeightsToHost()
    assert torch.equal(model.table.weight, before)
