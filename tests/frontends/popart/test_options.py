import pickle

import numpy as np
import pytest

import popart
from popart import CommGroup, CommGroupType, TensorLocation, TensorStorage, TileSet

SHARDED = popart.ReplicatedTensorSharding.On


def test_an_enum_converts_to_its_number():
    assert (int(popart.DataType.FLOAT), str(TileSet.IO), popart.ReductionType(1).name) == (11, "TileSet.IO", "Mean")
    assert popart.BatchSerializationTransformContext.Backward is popart.BatchSerializationTransformContext.Bwd
    assert TileSet.IO != 1


def test_options_are_assigned_by_value(tmp_path):
    options, settings = popart.SessionOptions(), popart.TensorLocationSettings(TensorStorage.OffChip, 5)
    options.weightTensorLocationSettings = options.accumulatorTensorLocationSettings = settings
    options.weightTensorLocationSettings.location.storage = TensorStorage.OnChip
    assert options.accumulatorTensorLocationSettings == settings
    assert settings.location.storage is TensorStorage.OffChip
    options.cachePath, options.accumulationFactor, options.enableOutlining = tmp_path, np.int64(3), 0
    assert (options.cachePath, type(options.accumulationFactor), options.enableOutlining) == (str(tmp_path), int, False)
    assert pickle.loads(pickle.dumps(options)) == options


@pytest.mark.parametrize(
    ("name", "value"),
    [("accumulationFactor", 2.5), ("enablePipelining", "False"), ("virtualGraphMode", 1), ("engineOptions", {"a": 1})],
)
def test_a_wrong_type_is_refused(name, value):
    with pytest.raises(TypeError, match=f"SessionOptions.{name} takes"):
        setattr(popart.SessionOptions(), name, value)


def test_a_misspelt_option_is_refused():
    with pytest.raises(AttributeError, match="enablePipeling"):
        popart.SessionOptions().enablePipeling = True


def test_derived_and_deprecated_options(caplog, monkeypatch):
    monkeypatch.setenv("POPART_CACHE_DIR", "a")
    monkeypatch.setenv("POPXL_CACHE_DIR", "b")
    options = popart.SessionOptions()
    options.enableExplicitIR(True)
    options.defaultPrefetchBufferingDepth = options.replicatedGraphCount = 4
    assert (options.cachePath, options.enableEngineCaching, options.useHostCopyOps) == ("b", True, True)
    assert (options.defaultBufferingDepth, options.getGlobalReplicationFactor()) == (4, 1)
    assert "defaultPrefetchBufferingDepth has been deprecated" in caplog.text


def test_constructors_take_every_overload():
    group = CommGroup(CommGroupType.Orthogonal, 2)
    whole = TensorLocation(TensorStorage.OffChip, TileSet.Compute, TileSet.Compute, SHARDED, group)
    assert whole == TensorLocation(TensorStorage.OffChip, SHARDED, shardingDomain=group)
    assert popart.TensorLocationSettings(storage=TensorStorage.OffChip).location == TensorLocation(
        TensorStorage.OffChip
    )
    batch = popart.ExecutionPhaseSchedule.Batch
    assert popart.ExecutionPhaseSettings(optimizerSchedule=batch).schedule is batch
    assert popart.AutodiffSettings().stitchStrategy is popart.AutodiffStitchStrategy.RecomputeAllNonInputs


@pytest.mark.parametrize(
    ("group", "first"),
    [
        (CommGroup(), list(range(8))),
        (CommGroup(CommGroupType.Consecutive, 2), [0, 1]),
        (CommGroup(CommGroupType.Orthogonal, 2), [0, 4]),
        (CommGroup(CommGroupType.Ungrouped, 0), [0]),
    ],
)
def test_comm_groups_convert_to_groupings_and_back(group, first):
    grouping = group.toReplicaGrouping(8)
    assert grouping.getReplicasAt(0) == first
    assert CommGroup(grouping) == group


def test_a_data_flow_checks_its_periods():
    every = popart.AnchorReturnType("everyN", 3, TileSet.IO)
    flow = popart.DataFlow(6, ["b", "a"], every)
    assert (flow.anchors(), flow.nAnchors(), flow.isAnchored("c"), flow.art("a").rp()) == (["a", "b"], 2, False, 3)
    assert (every.id().name, every.tileSet(), every.exchangeStrategy().name) == ("EveryN", TileSet.IO, "JustInTime")
    assert popart.AnchorReturnType("Sum", TileSet.IO).tileSet() is TileSet.IO
    with pytest.raises(popart.popart_exception, match="must be a factor"):
        flow.setBatchesPerStep(4)
    with pytest.raises(TypeError, match="not one string"):
        popart.DataFlow(1, "loss")


def test_mandatory_patterns_stay_on_unless_asserts_are_off():
    patterns = popart.Patterns(popart.PatternsLevel.Minimal)
    assert (patterns.MatMulOp, patterns.InPlace, popart.Patterns().isPatternEnabled("TiedGather")) == (
        True,
        False,
        False,
    )
    with pytest.raises(popart.popart_exception, match="'MatMulOp' must be enabled"):
        patterns.MatMulOp = False
    assert not patterns.enableRuntimeAsserts(False).enablePattern("MatMulOp", False).MatMulOp
    assert repr(popart.Patterns(["PadSum", "InPlace"])) == "InPlace PadSum"
    with pytest.raises(popart.popart_exception, match="Unknown pattern Inplace"):
        popart.Patterns(["Inplace"])


def test_names_and_versions():
    assert (popart.reservedGradientPrefix(), popart.reservedAccl1Prefix()) == ("Gradient___", "Accl1___")
    assert popart.versionString().startswith("{}.{}.{}+poprep.".format(*popart.versionNumber()))
    assert len(popart.packageHash()) == 10


def test_an_out_of_memory_exception_carries_its_report():
    error = popart.OutOfMemoryException(popart.OutOfMemoryError("Out of memory", "summary"))
    assert (str(error), error.getSummaryReport(), error.getProfilePath()) == ("Out of memory", "summary", "")
    assert popart.OutOfMemoryError().isSuccessful()
