import numpy as np
import pytest

import popart
from popart import CommGroup, CommGroupType, TensorInfo, VariableRetrievalMode, VariableSettings, popart_exception
from tests.frontends.popart.sessions import floats, prepared, run


@pytest.mark.parametrize("dtype", ["FLOAT", "float32", popart.DataType.FLOAT, np.float32, np.dtype("f4")])
def test_tensor_info_takes_any_name_of_a_type(dtype):
    info = TensorInfo(dtype, (2, 3))
    assert info == popart.getTensorInfo(np.zeros((2, 3), np.float32)) != TensorInfo("FLOAT16", [2, 3])
    assert (info.dataType(), info.data_type(), info.data_type_lcase()) == (popart.DataType.FLOAT, "FLOAT", "float32")
    assert (info.shape(), info.rank(), info.dim(1), info.nelms(), info.nbytes()) == ([2, 3], 2, 3, 6, 24)
    assert info.strides([2, 3]) == [12, 4]
    info.set(popart.DataType.FLOAT8_143, [4], [7])
    assert (info.nbytes(), info.metaShape()) == (4, [7])


@pytest.mark.parametrize(
    ("settings", "groups"),
    [
        (VariableSettings(), [[0, 1, 2, 3]]),
        (VariableSettings(CommGroup(CommGroupType.Consecutive, 2)), [[0, 1], [2, 3]]),
        (VariableSettings(CommGroup(CommGroupType.Orthogonal, 2)), [[0, 2], [1, 3]]),
        (VariableSettings(CommGroup(CommGroupType.Ungrouped, 0)), [[0], [1], [2], [3]]),
        (VariableSettings(2, 2, VariableRetrievalMode.OnePerGroup), [[0, 2], [1, 3]]),
    ],
)
def test_each_replica_starts_from_its_groups_row(settings, groups):
    count = len(groups)
    assert settings.groups(4) == groups
    assert [settings.getGroupRepresentative(g) for g in range(count)] == [members[0] for members in groups]
    assert settings.getGroupCount(4) == settings.numReplicasReturningVariable(4) == count
    assert settings.getRealGroupSize(4) == settings.getReplicaGrouping(4).getGroupSize() == 4 // count
    value = np.arange(count, dtype=np.float32).reshape(settings.shapeOnHost([1], 4))
    assert settings.shapeOnReplica(value.shape, 4, "w") == [1]

    builder = popart.Builder()
    builder.embedReplicationFactor(4)
    y = builder.aiOnnx.identity([builder.addInitializedInputTensor(value, settings)])
    assert builder.getTensorShape(y) == [1]
    rows = run(prepared(builder, [y], replicas=4))[y].ravel()
    assert [np.flatnonzero(rows == group).tolist() for group in range(count)] == groups


def test_variable_settings_report_what_they_were_given():
    grouped = VariableSettings(CommGroup(CommGroupType.Consecutive, 2), VariableRetrievalMode.AllReplicas)
    strided = VariableSettings(stride=2, groupSize=4, mode=VariableRetrievalMode.OnePerGroup)
    assert (grouped.isUsingCommGroup(), strided.isUsingCommGroup()) == (True, False)
    assert grouped.getCommGroupType() is grouped.getSharedVariableDomain().type is CommGroupType.Consecutive
    assert (grouped.getRetrievalMode(), grouped.numReplicasReturningVariable(8)) == (
        VariableRetrievalMode.AllReplicas,
        8,
    )
    assert (strided.getStride(), strided.getGroupSize()) == (2, 4)
    with pytest.raises(popart_exception, match=r"'w' has 4 groups of replicas.*its shape is \[3\]"):
        grouped.shapeOnReplica([3], 8, "w")
    with pytest.raises(popart_exception, match="AllReduceReplicas is not supported"):
        VariableSettings(VariableRetrievalMode.AllReduceReplicas).verify()


def test_a_broadcast_input_has_no_replica_axis():
    settings = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    assert settings.tileSet() is popart.TileSet.Compute
    assert settings.exchangeStrategy() is popart.ExchangeStrategy.JustInTime
    builder = popart.Builder()
    y = builder.aiOnnx.neg([builder.addInputTensor("FLOAT", [2], settings, "x")])
    assert run(prepared(builder, [y], replicas=2), x=floats(1, 2))[y].tolist() == [[-1, -2], [-1, -2]]


def test_input_shape_info_fills_in_open_lengths():
    builder, shapes, device = popart.Builder(), popart.InputShapeInfo(), popart.DeviceManager().createCpuDevice()
    y = builder.aiOnnx.neg([builder.addInputTensor("FLOAT", [-1, 2], "x")])
    with pytest.raises(popart_exception, match=r"'x' must be specified in InputShapeInfo, as it has shape \[-1, 2\]"):
        prepared(builder, [y])
    shapes.add("x", TensorInfo("FLOAT", [3, 2]))
    assert shapes.has("x") and not shapes.has(y) and shapes.get("x").shape() == [3, 2]
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [y]), device, inputShapeInfo=shapes)
    assert session.getInfo(y).shape() == [3, 2]
