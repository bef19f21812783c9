"""Batching, results, the copies of the weights, and files."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import poprep
import poprep.testing
import poptorch
from poptorch import CommGroupType, OutputMode, VariableRetrievalMode
from tests.frontends.poptorch.support import (
    Classifier,
    Function,
    assert_same,
    assert_trains_like_pytorch,
    batch,
    on_device,
    replicated,
    step_in_pytorch,
)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (OutputMode.All, [1, 5, 9, 13, 17, 21, 25, 29]),
        (OutputMode.Final, [25, 29]),
        (OutputMode.Sum, [52, 68]),
        (OutputMode.EveryN, [9, 13, 25, 29]),
    ],
)
def test_axis_0_is_split_with_the_replicas_varying_fastest(mode, expected):
    options = replicated(2, iterations=4).outputMode(mode, 2)
    assert on_device(torch.sum, torch.arange(16), options=options).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "expected"), [(CommGroupType.Consecutive, [1, 1, 2, 2]), (CommGroupType.Orthogonal, [1, 2, 1, 2])]
)
def test_an_input_group_shares_a_micro_batch(kind, expected):
    options, x = replicated(4).inputReplicaGrouping(2, kind), torch.arange(2)
    assert on_device(lambda x: x.add_(1), x, options=options).tolist() == expected
    assert x.tolist() == [1, 2]


def test_nested_arguments_and_results_keep_their_form():
    executor = poptorch.inferenceModel(Function(lambda d, scale: {"y": [d["a"] * scale, (d["b"][0], None)]}))
    result = executor({"a": torch.ones(1), "b": (torch.tensor([True]),)}, scale=3)
    assert result == {"y": [3, (True, None)]}
    for changed, message in (
        (({"a": torch.ones(2), "b": (torch.tensor([True]),)}, 3), r"Shape mismatch for #0\['a'\]"),
        (({"a": torch.ones(1), "b": (torch.tensor([True]),)}, 4), "scale: expected 3 but got 4"),
    ):
        with pytest.raises(poptorch.Error, match=message):
            executor(changed[0], scale=changed[1])


def test_inputs_that_cannot_be_split_or_narrowed_are_refused():
    with pytest.raises(AssertionError, match=r"batch dimension \(3\) must be a multiple"):
        on_device(torch.neg, torch.ones(3), options=replicated(2))
    with pytest.raises(poptorch.Error, match="only 32 bits"):
        on_device(torch.neg, torch.tensor([2**40]))


def test_a_result_is_a_plain_tensor():
    loss = poptorch.trainingModel(Classifier())(*batch())
    assert type(loss) is torch.Tensor and copy.deepcopy(loss) == loss
    torch.save(loss, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()))) is torch.Tensor and f"{loss:.2f}" == f"{loss.item():.2f}"
    with pytest.raises(poptorch.Error, match="cannot be called explicitly"):
        loss.backward()


@pytest.mark.parametrize(
    "read",
    [
        lambda model, old: old.clone(),
        lambda model, old: model.state_dict()["head.weight"],
        lambda model, old: copy.deepcopy(model).head.weight,
        lambda model, old: pickle.loads(pickle.dumps(model)).head.weight,
        lambda model, old: model.head(torch.eye(8)).T - model.head.bias[:, None],
        lambda model, old: torch.cat(tensors=[old]),
    ],
)
def test_trained_weights_reach_the_host_at_their_first_use(read):
    model, reference = Classifier(), Classifier()
    old = model.head.weight
    poptorch.trainingModel(model, optimizer=sgd(model))(*batch())
    step_in_pytorch(reference, sgd(reference), batch())
    torch.testing.assert_close(read(model, old), reference.head.weight)
    assert model.head.weight is old and type(old) is nn.Parameter and b"poptorch._" not in pickle.dumps(model)


def test_inference_follows_training_even_on_a_submodule():
    model, (x, labels) = Classifier(), batch()
    training, inference = poptorch.trainingModel(model), poptorch.inferenceModel(model.hidden)
    before = inference(x)
    for _ in range(2):
        training(x, labels)
        torch.testing.assert_close(inference(x), model.hidden(x))
    assert not torch.equal(inference(x), before)


def test_a_model_is_trained_by_one_executor_at_a_time():
    model = Classifier()
    poptorch.trainingModel(model)
    with pytest.raises(RuntimeError, match="already been wrapped"):
        poptorch.trainingModel(model)
    assert poptorch.trainingModel(copy.deepcopy(model))(*batch()) > 0
    model.destroy()
    assert poptorch.trainingModel(model)(*batch()) > 0


def test_each_replica_keeps_its_own_batch_statistics():
    x = batch()[0]
    model = Function(lambda x: poptorch.identity_loss(model.norm(x) * x, "mean"))
    model.norm, reference = nn.BatchNorm1d(6), nn.BatchNorm1d(6)
    executor = poptorch.trainingModel(model, replicated(2, accumulation=2))
    executor(x)
    reference(x[:2]), reference(x[4:6])
    torch.testing.assert_close(dict(model.norm.named_buffers()), dict(reference.named_buffers()))
    first, second = poprep.testing.replica_values(executor, "norm.running_mean")
    assert (first != second).all()


@pytest.mark.parametrize("retrieval", VariableRetrievalMode)
def test_grouped_weights_learn_within_their_groups(retrieval):
    model = Function(lambda w, x: poptorch.identity_loss(w * x, "sum"), torch.tensor([[10.0], [20.0]]))
    executor = poptorch.trainingModel(model, replicated(4), torch.optim.SGD(model.parameters(), lr=1))
    executor.weights[0].replicaGrouping(CommGroupType.Orthogonal, 2, retrieval)
    executor(torch.tensor([1.0, 2, 3, 6]))
    executor.detachFromDevice()
    assert executor(torch.ones(4)).tolist() == [9, 18, 9, 18]
    assert model.weights[0].flatten().tolist() == [8.5, 17.5] * (1 + (retrieval is VariableRetrievalMode.AllReplicas))


def blocked():
    model = Classifier()
    poptorch.BeginBlock(model.hidden, "a")
    poptorch.BeginBlock(model.head, "b")
    return model


@pytest.mark.parametrize(
    "strategy",
    [
        poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement),
        poptorch.ShardedExecution("a", "b"),
        poptorch.SerialPhasedExecution(poptorch.Stage("a").ipu(1), "b"),
        poptorch.ParallelPhasedExecution("a", "b"),
    ],
    ids=repr,
)
def test_a_strategy_places_the_blocks_and_changes_no_value(strategy):
    options = replicated(2, accumulation=3).setExecutionStrategy(strategy)
    executor, _ = assert_trains_like_pytorch(blocked(), sgd, batch(12), options)
    program = poprep.session.core_of(executor).program
    assert {program.variables[name].ipu for name in ("hidden.weight", "head.weight")} == {0, 1}
    assert bool(program.execution.pipeline_stages) == (type(strategy) is poptorch.PipelinedExecution)


def test_a_pipeline_needs_enough_micro_batches():
    with pytest.raises(poptorch.Error, match=r"number of pipeline stages \(3\)"):
        poptorch.trainingModel(blocked(), replicated(accumulation=2))(*batch())


def test_256_replicas_need_the_model_device():
    with pytest.raises(poptorch.Error, match=r"Too many IPUs requested \(256\).*useIpuModel"):
        poptorch.trainingModel(Classifier(), replicated(256))(*batch(256))
    executor, _ = assert_trains_like_pytorch(Classifier(), sgd, batch(256), replicated(256).useIpuModel(True))
    poprep.testing.assert_replicas_in_sync(executor)


def test_random_numbers_go_on_after_detaching_and_can_be_resumed():
    def dropper():
        return poptorch.inferenceModel(nn.Dropout(), replicated(2).randomSeed(3))

    steady, interrupted, x = dropper(), dropper(), torch.ones(2, 64)
    first, state, second = steady(x), steady.rng_state, steady(x)
    assert not torch.equal(first, second) and not torch.equal(*first)
    assert_same(interrupted(x), first)
    interrupted.detachFromDevice()
    assert_same(interrupted(x), second)
    steady.rng_state = state
    assert_same(steady(x), second)


def adam_trainer(options=None):
    model = Classifier(dropout=0.3)
    return poptorch.trainingModel(
        model, (options or replicated(2)).randomSeed(1), poptorch.optim.Adam(model.parameters())
    )


def test_a_saved_executor_goes_on_exactly(tmp_path):
    executor = adam_trainer()
    executor(*batch())
    executor.save(tmp_path / "model.poptorch")
    loaded = poptorch.load(tmp_path / "model.poptorch")
    assert poprep.executable_info(loaded).deserialized
    assert_same([loaded(*batch()), loaded(*batch())], [executor(*batch()), executor(*batch())])
    with pytest.raises(poptorch.Error, match=r"These differ:.*replicatedGraphCount"):
        adam_trainer(replicated(4)).loadExecutable(tmp_path / "model.poptorch")


def test_the_cache_serves_the_same_model_only(tmp_path):
    def run(scale, weight):
        model = Function(lambda w, x: poptorch.identity_loss(w * x * scale, "sum"), torch.full((1,), weight))
        executor = poptorch.trainingModel(model, poptorch.Options().enableExecutableCaching(tmp_path))
        return executor(torch.ones(1)).item(), poprep.executable_info(executor).hit

    assert [run(2, 1.0), run(2, 5.0), run(3, 1.0)] == [(2, False), (10, True), (3, False)]


def test_a_checkpoint_has_the_state_dict_s_names_and_reaches_the_model(tmp_path):
    first, second = adam_trainer(), adam_trainer()
    first(*batch())
    poprep.save_checkpoint(first, tmp_path / "a.h5")
    with poprep.read_checkpoint(tmp_path / "a.h5") as file:
        assert_same({name: torch.tensor(file[name]) for name in first.state_dict()}, dict(first.state_dict()))
    with pytest.raises(poptorch.Error, match="compile"):
        poprep.load_checkpoint(second, tmp_path / "a.h5")
    second.compile(*batch())
    poprep.load_checkpoint(second, tmp_path / "a.h5")
    assert_same(second.state_dict(), first.state_dict())
    assert_same([second(*batch()), second(*batch())], [first(*batch()), first(*batch())])


def test_a_report_is_printed_or_written(tmp_path):
    executor = adam_trainer(replicated(2).enableProfiling(tmp_path).modelName("tiny"))
    executor.compile(*batch())
    assert "2 replicas" in str(poprep.report(executor)) and (tmp_path / "tiny/report.html").exists()


def test_every_listed_name_can_be_anchored():
    executor = adam_trainer()
    executor.compile(*batch())
    options = replicated(2)
    for name in executor.getTensorNames():
        options.anchorTensor(name, name)
    anchoring = adam_trainer(options)
    assert_same(anchoring(*batch()), anchoring.getAnchoredTensor("loss"))
    assert_same(anchoring.getAnchoredTensor("UpdatedVar___head.bias")[:3], anchoring.head.bias)


def test_replicas_may_write_to_a_buffer_only_if_they_may_drift():
    model = Function(lambda x: (model.total.add_(x), torch.ones(1)))
    model.register_buffer("total", torch.zeros(1))
    x = torch.tensor([1.0, 10])
    with pytest.raises(poptorch.Error, match="writes to 'total'"):
        poptorch.inferenceModel(model, replicated(2))(x)
    executor = poptorch.inferenceModel(model, replicated(2).broadcastBuffers(False))
    executor(x)
    totals, constant = executor(x)
    assert totals.tolist() == [2, 20] and constant.tolist() == [1]


def test_a_float16_model_trains_in_float16():
    model, reference, (x, labels) = Classifier().half(), Classifier(), batch()
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.5, loss_scaling=128, accum_type=torch.half)
    executor = poptorch.trainingModel(model, replicated(2, accumulation=2), optimizer)
    executor(x.half(), labels)
    step_in_pytorch(reference, sgd(reference), (x, labels))
    assert poprep.testing.replica_values(executor, "head.weight").dtype == "float16"
    torch.testing.assert_close(model.state_dict(), reference.half().state_dict(), rtol=0, atol=2e-3)


def test_a_model_that_cannot_fit_an_ipu_is_refused_with_the_remedy():
    model = Function(lambda w: poptorch.identity_loss(w, "sum"), torch.zeros(100_000_000, dtype=torch.half))
    with pytest.raises(poptorch.Error, match="useIpuModel"):
        poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters())).compile()


def test_training_needs_no_onnx():
    program = (
        "import sys, torch, poptorch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return poptorch.identity_loss(super().forward(x), 'sum')\n"
        "poptorch.trainingModel(Net(2, 2))(torch.ones(1, 2))\n"
        "assert not {'onnx', 'poprep.onnx'} & sys.modules.keys()\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
