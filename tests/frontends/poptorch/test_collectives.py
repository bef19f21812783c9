"""Each collective's value and gradient, against PyTorch on all replicas' tensors at once."""

import pytest
import torch

import popdist.poptorch
import poprep
import poptorch
from poprep.testing import run_on_ranks
from poptorch import collectives as C
from tests.frontends.poptorch.support import Function, group_weights, on_device, replicated

GROUPS = [(None, [[0, 1, 2, 3]]), (C.Group(2), [[0, 1], [2, 3]]), (C.Group(stride=2), [[0, 2], [1, 3]])]
CASES = {  # The collective, and what member i of k gets, given the members' stacked tensors.
    "sum": (C.all_reduce, lambda xs, i, k: xs.sum(0)),
    "mean": (lambda x, g: C.all_reduce(x, g, "mean"), lambda xs, i, k: xs.mean(0)),
    "max": (lambda x, g: C.all_reduce(x, g, "max"), lambda xs, i, k: xs.amax(0)),
    "min": (lambda x, g: C.all_reduce(x, g, "min"), lambda xs, i, k: xs.amin(0)),
    "gather": (lambda x, g: C.all_gather(x, g, -1), lambda xs, i, k: torch.cat(list(xs), -1)),
    "gather scalars": (lambda x, g: C.all_gather(x.sum(), g), lambda xs, i, k: xs.sum((1, 2))),
    "scatter": (lambda x, g: C.reduce_scatter(x, g, 1), lambda xs, i, k: xs.sum(0).chunk(k, 1)[i]),
    "scatter mean": (lambda x, g: C.reduce_scatter(x, g, op="mean"), lambda xs, i, k: xs.mean(0).chunk(k)[i]),
    "exchange": (C.all_to_all, lambda xs, i, k: torch.cat([x.chunk(k)[i] for x in xs])),
    "exchange axes": (
        lambda x, g: C.all_to_all(x, g, 1, 0),
        lambda xs, i, k: torch.cat([x.chunk(k, 1)[i] for x in xs]),
    ),
    "index": (lambda x, g: x * C.replica_index(g) + C.group_size(g), lambda xs, i, k: xs[i] * i + k),
}


def uneven_loss(y, factor):
    """It differs between replicas and between elements, so that a gradient in the wrong place shows."""
    return (y * factor + torch.arange(y.numel()).view(y.shape)).sin().sum()


@pytest.mark.parametrize(("group", "members"), GROUPS, ids=["all", "neighbours", "strided"])
def test_values_and_gradients_are_those_of_the_mean_loss(group, members):
    def forward(*arguments):
        ys = [collective(w, group) for (collective, _), w in zip(CASES.values(), arguments)]
        return poptorch.identity_loss(sum(uneven_loss(y, arguments[-1]) for y in ys), "sum"), ys

    start, factors = torch.randint(4, (4, 4, 8), generator=torch.Generator().manual_seed(0)) / 2, torch.arange(1.0, 5)
    model = Function(forward, *(start.clone() for _ in CASES))
    executor = poptorch.trainingModel(model, replicated(4), torch.optim.SGD(model.parameters(), lr=1))
    group_weights(executor, 1, *dict(model.named_parameters()))
    _, results = executor(factors)
    for (name, (_, oracle)), result, weight in zip(CASES.items(), results, model.weights):
        w = start.clone().requires_grad_()
        ys = {r: oracle(w[row], i, len(row)) for row in members for i, r in enumerate(row)}
        (sum(uneven_loss(y, factors[r]) for r, y in ys.items()) / 4).backward()
        torch.testing.assert_close({name: result}, {name: torch.cat([ys[r] for r in range(4)])})
        torch.testing.assert_close({name: start - weight}, {name: w.grad})


@pytest.mark.parametrize("run", [lambda f, x: f(x), on_device], ids=["outside an executor", "one replica"])
def test_one_replica_needs_no_other_code(run):
    x = torch.randn(4, 8)
    results = run(lambda x: [collective(x, C.Group()) for collective, _ in CASES.values()], x)
    torch.testing.assert_close(results, [oracle(x[None], 0, 1) for _, oracle in CASES.values()])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16, torch.bfloat16])
def test_other_types_keep_their_type(dtype):
    def forward(x):
        ys = C.all_to_all(x), C.all_gather(x), C.all_reduce(x, op="max")
        assert [y.dtype for y in ys] == [dtype] * 3
        return torch.cat(ys)

    result = on_device(forward, torch.tensor([1, 0, 1, 1]).to(dtype), options=replicated(2))
    assert result.view(2, 8).tolist() == [[1, 1, 1, 0, 1, 1, 1, 1], [0, 1, 1, 0, 1, 1, 1, 1]]


def test_a_constant_is_reduced_too():
    assert on_device(lambda: C.all_reduce(torch.ones(1)), options=replicated(2)).tolist() == [2, 2]


def test_a_report_counts_the_collectives_of_forward():
    executor = poptorch.inferenceModel(Function(lambda x: C.reduce_scatter(C.all_gather(x) * x[0])), replicated(2))
    executor.compile(torch.ones(16))
    assert all(name in str(poprep.report(executor)) for name in ("all-gather", "reduce-scatter"))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: C.all_reduce(x, C.Group(3)), r"size=3.* does not fit .*\[1, 2\]"),
        (lambda x: C.all_reduce(x, 2), r"such as Group\(4\)"),
        (lambda x: C.Group(0), "at least 1"),
        (lambda x: C.all_reduce(x, op="add"), "Use one of"),
        (lambda x: C.all_reduce(x.long(), op="mean"), "Convert the tensor"),
        (lambda x: C.all_reduce(x > 0), "not booleans"),
        (lambda x: C.all_gather([x]), "one tensor, not list"),
        (lambda x: C.all_gather(x, dim=1), "no dimension 1"),
        (lambda x: C.all_to_all(x), "cut into 2 equal parts"),
        (lambda x: C.reduce_scatter(x, op="max"), "'sum' or 'mean'"),
        (lambda x: x if C.replica_index() == 0 else -x, "torch.where"),
        (lambda x: x * C.all_reduce(torch.ones(())).item(), "torch.where"),
        (lambda x: poptorch.cond(C.replica_index() == 0, C.all_reduce, [x], torch.neg, [x]), "(?i)collective"),
    ],
)
def test_a_mistake_is_named(forward, message):
    with pytest.raises((poptorch.Error, AssertionError), match=message):
        on_device(forward, torch.ones(6), options=replicated(2))


def gather_as_instance():
    x = torch.full((2,), 10.0 * poprep.rank())
    return on_device(lambda x: C.all_gather(x + C.replica_index()), x, options=popdist.poptorch.Options()).tolist()


@pytest.mark.slow
def test_the_replicas_of_all_instances_take_part():
    assert run_on_ranks(gather_as_instance, 2, launcher="poprun", replicas=4, timeout=280) == [[0, 1, 12, 13] * 2] * 2
