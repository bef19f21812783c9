"""Where the Program says that ops and variables are, and the models that cannot be placed."""

import numpy as np
import pytest

import popart
from popart import RecomputationType, VirtualGraphMode
from tests.poprep.compiler.training.sessions import Model, Trainer, chain, options, pipelined

SGD = popart.SGD({"defaultMomentum": (0.9, True)})
MANUAL, AUTO = {"virtualGraphMode": VirtualGraphMode.Manual}, {"virtualGraphMode": VirtualGraphMode.Auto}
UNPLACED = (None,) * 4


def phased(phases, **fields):
    settings = options(virtualGraphMode=VirtualGraphMode.ExecutionPhases, **fields)
    settings.executionPhaseSettings.phases = phases
    return settings


def places(trainer, part, field="stage"):
    sites = (i.site for i in trainer.instructions("MatMul") if i.site.part == part)
    return list(dict.fromkeys((site.ipu, getattr(site, field)) for site in sites))


def copies(trainer):
    return [(i.op.source, i.op.destination, i.site.stage) for i in trainer.instructions("IpuCopy")]


def recomputed(trainer):
    return list(dict.fromkeys(i.site.name for i in trainer.instructions() if i.site.recompute))


def test_the_backward_pass_mirrors_the_stages():
    trainer = Trainer(chain(), SGD, pipelined(2, 5), ipus=3)
    assert places(trainer, "forward") == [(0, 0), (1, 1), (2, 2)]
    assert places(trainer, "backward") == [(2, 2), (1, 3), (0, 4)]
    assert copies(trainer) == [(0, 1, 1), (1, 2, 2), (2, 1, 3), (1, 0, 4)]
    assert [(i.site.ipu, i.site.stage) for i in trainer.instructions("AllReduce")] == [(0, None), (1, None), (2, None)]
    assert [trainer.program.variables[f"Accl___w{layer}"].ipu for layer in range(3)] == [0, 1, 2]
    assert (trainer.program.execution.pipeline_stages, trainer.program.execution.accumulation) == (5, 5)


@pytest.mark.parametrize(("pipelining", "expected"), [(True, [(0, 1, 1), (1, 2, 2)]), (False, [(0, 2, None)])])
def test_only_a_pipeline_carries_a_tensor_through_the_ipus_between(pipelining, expected):
    model = chain()
    with model.builder.virtualGraph(2):
        y = model.builder.aiOnnx.add([model.layers[-1], "x"])
    trainer = Trainer(model, None, pipelined(enablePipelining=pipelining), 3, [y], ipus=3)
    moves = [i for i in trainer.instructions("IpuCopy") if i.outputs[0].name.startswith("x_c")]
    assert [(i.op.source, i.op.destination, i.site.stage) for i in moves] == expected


def test_annotations_are_dropped_when_their_options_are_off():
    trainer = Trainer(chain(stages=(0, 1, 2)), SGD)
    assert {(i.site.ipu, i.site.stage, i.site.phase) for i in trainer.instructions()} == {(None, None, None)}


@pytest.mark.parametrize(("ratios", "expected"), [([], [0, 0, 1, 1]), ([0.25, 0.75], [0, 1, 1, 1])])
def test_automatic_virtual_graphs_share_out_the_weights(ratios, expected):
    program = Trainer(chain(UNPLACED), SGD, options(2, virtualGraphSplitRatios=ratios, **AUTO), ipus=2).program
    assert [program.variables[f"w{layer}"].ipu for layer in range(4)] == expected


def test_automatic_virtual_graphs_do_not_cut_through_a_residual_block():
    builder = popart.Builder()
    weights = [builder.addInitializedInputTensor(np.ones((8, 8), np.float32), f"w{layer}") for layer in range(4)]
    h = inner = builder.aiOnnx.matmul([builder.addInputTensor("FLOAT", [1, 8]), weights[0]])
    for weight in weights[1:]:
        inner = builder.aiOnnx.matmul([inner, weight])
    y = builder.aiOnnx.add([h, inner])
    trainer = Trainer(Model(builder, y, {}), None, options(constantWeights=False, **AUTO), anchors=[y], ipus=2)
    assert [variable.ipu for variable in trainer.program.variables.values()] == [0, 1, 1, 1]


def test_phases_take_turns_on_the_ipus_and_keep_activations_off_chip():
    off_chip = popart.TensorLocationSettings(popart.TensorStorage.OffChip)
    model = chain(UNPLACED)
    for layer, output in enumerate(model.layers):
        model.builder.executionPhase(output, layer)
    settings = phased(4, activationTensorLocationSettings=off_chip, numIOTiles=32)
    settings.batchSerializationSettings.factor = 2
    trainer = Trainer(model, SGD, settings, ipus=2)
    assert [(i.site.ipu, i.site.phase) for i in trainer.instructions("Tanh")] == [(0, 0), (1, 1), (0, 2), (1, 3)]
    assert places(trainer, "backward", "phase")[-1] == (0, 6)
    assert all(i.site.off_chip for i in trainer.instructions("Tanh"))
    execution = trainer.program.execution
    assert (execution.phases, execution.batch_serialisation, execution.io_tiles) == (7, 2, 32)


@pytest.mark.parametrize(
    "settings",
    [options(**AUTO), phased(3), *(options(autoRecomputation=strategy) for strategy in RecomputationType)],
)
def test_placement_and_recomputation_change_no_bit(settings):
    x = np.random.default_rng(0).random((3, 4, 4), np.float32)
    plain, placed = (Trainer(chain(UNPLACED), SGD, chosen, 3, ipus=2) for chosen in (options(), settings))
    plain.run({"x": x})
    placed.run({"x": x})
    np.testing.assert_equal(placed.state(), plain.state())


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (RecomputationType.NormOnly, []),
        (RecomputationType.Standard, ["product0", "h0", "h1", "product2", "product3"]),
        (RecomputationType.Pipeline, ["product0", "h0", "product1", "h1"]),
        (RecomputationType.RecomputeAll, [f"{op}{i}" for i in range(4) for op in ("product", "h")] + ["loss"]),
    ],
)
def test_automatic_recomputation_marks_forward_ops(strategy, expected):
    assert (
        recomputed(Trainer(chain((0, 0, 1, 1)), SGD, pipelined(1, 3, autoRecomputation=strategy), ipus=2)) == expected
    )


def test_manual_recomputation_is_marked_and_excludes_the_other_kinds():
    model = chain()
    model.builder.recomputeOutputInBackwardPass(model.layers[1])
    assert recomputed(Trainer(model, SGD)) == ["h1"]
    with pytest.raises(popart.popart_exception, match="A mixture of auto and manual recomputation"):
        Trainer(model, SGD, options(autoRecomputation=RecomputationType.Standard))
    with pytest.raises(popart.popart_exception, match="user annotation for recomputation is not allowed"):
        Trainer(model, SGD, pipelined(), 5, ipus=3)


def test_an_implicit_pipeline_cannot_recompute_a_tensor_for_two_stages():
    model = chain((0, 1), (0, 1))
    with model.builder.virtualGraph(0), model.builder.pipelineStage(2):
        model.loss = model.builder.aiGraphcore.identityloss([model.builder.aiOnnx.add(model.layers)])
    settings = pipelined(1, 5, autoRecomputation=RecomputationType.Pipeline)
    with pytest.raises(popart.popart_exception, match="recomputed both for pipeline stage 2 and for the backward pass"):
        Trainer(model, SGD, settings, ipus=2)
    settings.enableExplicitIR(True)
    assert "h0" in recomputed(Trainer(model, SGD, settings, ipus=2))


def shared_weight():
    model = chain((0, 1))
    with model.builder.virtualGraph(1):
        model.loss = model.builder.aiGraphcore.identityloss([model.builder.aiOnnx.add([model.layers[-1], "w0"])])
    return model


def late_phase():
    model = chain(UNPLACED)
    model.builder.executionPhase(model.loss, 3)
    return model


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (chain((0, None)), options(**MANUAL), r"Either all Ops must .* Op\(product1, inputs="),
        (chain(UNPLACED), options(**MANUAL), "SessionOptions flag virtualGraphMode is"),
        (chain((0, 3)), options(**MANUAL), "invalid virtual graph 3: each replica has 3 IPUs"),
        (chain(), options(enablePipelining=True), "Pipelining requires more than 1 IPU"),
        (chain(stages=(0, None, 2)), pipelined(), "Only some ops have had their pipeline stage set"),
        (chain(stages=(0, 1, 1)), pipelined(), "have the same pipeline stage 1"),
        (
            chain(stages=(0, 1, 3)),
            pipelined(),
            r"The set of pipeline stages for all Ops contains a gap: it is \[0, 1, 3",
        ),
        (chain((0, 1, 0)), pipelined(), "is consumed in an earlier pipeline stage than it is produced"),
        (shared_weight(), pipelined(), "Can not copy variable tensor w0"),
        (chain(), pipelined(1, 4), r"depth \(gradient accumulation factor\) must equal at least .* stages \(5\)"),
        (chain(), pipelined(), r"depth \(batchesPerStep\) must equal at least the number of pipeline stages \(5\)"),
        (chain(), options(createImplicitPipeliningFwdOnlyProgram=True), "needs implicit pipelining"),
        (chain(UNPLACED), options(virtualGraphSplitRatios=[1.0], **AUTO), "one positive share for each"),
        (late_phase(), phased(3), "is in execution phase 3, but executionPhaseSettings.phases is 3"),
        (chain(), options(executionPhaseSettings=popart.ExecutionPhaseSettings(2)), "need virtualGraphMode"),
        (chain(), options(accumulationFactor=2), "enableGradientAccumulation is false"),
    ],
)
def test_what_cannot_be_placed_is_refused(model, settings, message):
    with pytest.raises(popart.popart_exception, match=message):
        Trainer(model, SGD, settings, 4, ipus=3)


def test_too_few_ops_for_the_ipus_are_refused():
    with pytest.raises(popart.popart_exception, match="Couldn't find enough splits for 4 IPUs"):
        Trainer(chain([None]), SGD, options(**AUTO), ipus=4)
