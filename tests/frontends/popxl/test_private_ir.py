"""`popart._internal.ir`, used as libraries on top of PopXL use it."""

import numpy as np
import pytest

import popart
import popart._internal.ir as _ir
import popxl
from popxl import ops
from popxl.context import _execution_context
from popxl.transforms import ExpectedConnection, GradGraphInfo, autodiff
from tests.frontends.popxl.programs import values


def op_types(graph):
    return [op.opType() for op in graph._pb_graph.getOpSchedule()]


def test_reading_a_graph(ir):
    x = popxl.variable(np.ones((2, 3)))
    with popxl.ipu(1):
        y = ops.var_updates.accumulate_(x + x, x)
    moved = y.copy_to_ipu(0)
    main = ir.main_graph._pb_graph
    add, *_, accumulate, copy = main.getOps()
    assert isinstance(add, _ir.op.AddOp) and not isinstance(add, _ir.op.exchange.HostLoadOp)
    assert isinstance(accumulate, _ir.op.AccumulateOp) and not hasattr(add, "getCalledGraph")
    assert (add.getVirtualGraphId(), copy.getSourceIpu(y.id), copy.getDestIpu()) == (1, 1, 0)
    assert add.getInputIndexMap() == {0: x._pb_tensor, 1: x._pb_tensor} and add.inTensor(1).id == x.id
    assert x._pb_tensor.consumers.getOps()[0] == add and not x._pb_tensor.hasProducer()
    assert moved._pb_tensor.getProducer() == copy and popxl.Tensor._from_pb_tensor(copy.outTensor(0)) == moved
    assert (x._pb_tensor.tensorType(), y._pb_tensor.tensorType()) == (_ir.TensorType.Variable, _ir.TensorType.ActGrad)
    assert ir._pb_ir.getAllGraphs() == [ir._pb_ir.getMainGraph()] == [x._pb_tensor.getGraph()]
    assert popxl.Graph._from_pb(main) is ir.main_graph and main.id.str() == ""


def test_products_show_their_operands_as_multiplied_and_keep_their_settings(ir):
    graph = ir.create_graph(
        ops.matmul, popxl.TensorSpec((2, 3), popxl.float32), popxl.TensorSpec((3, 5), popxl.float32)
    )
    products = [op for op in autodiff(graph).graph._pb_graph.getOps() if isinstance(op, _ir.op.MatMulOp)]
    assert [[t.info.shape() for t in op.getInputTensors()] for op in products] == [[[2, 5], [5, 3]], [[3, 2], [2, 5]]]
    products[0].setAvailableMemoryProportion(0.2)
    products[0].setUseFullyConnectedPass(True)
    assert [(op.getAvailableMemoryProportion(), op.useFullyConnectedPass()) for op in products] == [
        (0.2, True),
        (None, False),
    ]
    image = popxl.constant(np.ones((1, 1, 2, 2)))
    ops.conv(image, image)
    (conv,) = (op for op in ir.main_graph._pb_graph.getOps() if hasattr(op, "getConvOptions"))
    conv.setConvOptions(_ir.op.ConvOptions([0.4]))
    assert conv.getConvOptions().availableMemoryProportions == [0.4]


def test_patterns_change_no_value(ir):
    y, patterns = popxl.variable(2) * 3, _ir.patterns.Patterns(_ir.patterns.PatternsLevel.Default)
    ir._pb_ir.setPatterns(patterns)
    ir._pb_ir.applyPreAliasPatterns(ir.main_graph._pb_graph)
    ir._pb_ir.applyInplacePattern(ir.main_graph._pb_graph)
    assert ir._pb_ir.getPatterns() is patterns and values(y) == [6]


@pytest.mark.parametrize(("region", "expected"), [(_ir.view.Region.getFull(()), 3), (_ir.view.Region.getEmpty(0), 0)])
def test_a_tensor_can_be_routed_into_a_loop_that_exists(ir, region, expected):
    count, inner = popxl.variable(0), ir.create_empty_graph("inner")
    loop = ops.repeat_with_info(inner, 3)._op
    (call,) = loop.getCalledGraph().getOps()
    index, passed = loop.getNumExplicitInputs(), popxl.Graph._from_pb(loop.getCalledGraph())._create_tensor_id("count")
    loop.addLoopInput(index, count.id, passed, False)
    with inner:
        ops.add_(popxl.graph_input((), popxl.int32).reshape_([1]), popxl.constant(1))
    assert not call.hasInput(0)
    call.connectInTensor(call.subgraphInToOpInIndex(0), passed)
    loop.addModified(index, [region])
    call.addModified(0, [region])
    assert (loop.getTripCountValue(), loop.inIndex(count._pb_tensor), loop.opInToSubgraphInIndex(index)) == (3, 2, 0)
    assert loop.hasInputTensor(count._pb_tensor) and values(count) == [expected]
    assert count._pb_tensor.modifiedRegionsByOps([loop]) == [region]
    assert not inner.inputs[0]._pb_tensor.modifiedRegionsByOps(inner._pb_graph.getOps())[0].isEmpty()


def test_a_loop_can_be_made_to_carry_another_tensor(ir):
    x = popxl.constant(1)
    inner = ir.create_graph(lambda t: t, x)
    loop = ops.repeat_with_info(inner, 4, x)._op
    with inner:
        doubled = inner.inputs[0] * 2
    inner._pb_graph.markAsOutput(doubled.id)
    (call,) = loop.getCalledGraph().getOps()
    call.createAndConnectOutTensor(inner._pb_graph.getOutputIndex(doubled.id), "carried")
    call.setup()
    loop.addLoopOutput(0, loop.outId(0), "carried", True)
    assert values(popxl.Tensor._from_pb_tensor(loop.outTensor(0))) == [16]


def test_ops_can_be_moved_into_a_loop_in_their_order(ir):
    buffer = popxl.remote_buffer((), popxl.int32)
    handle = popxl.remote_variable(1, buffer)
    with _execution_context(_ir.ExecutionContext.WeightsFromHostFragment):
        state = ops.remote_load(buffer, 0)
    with _execution_context(_ir.ExecutionContext.WeightsToHostFragment):
        ops.remote_store(buffer, 0, state)
    with popxl.in_sequence():
        ops.add_(state, state)
    main, body = ir.main_graph._pb_graph, ir.create_empty_graph("body")
    before, clones = op_types(ir.main_graph), {op: [op.cloneIntoGraph(body._pb_graph)] for op in main.getOpSchedule()}
    with body:
        inside = {state._pb_tensor: popxl.graph_input(**state.spec, by_ref=True)}
    for op, (clone,) in clones.items():
        for index, tensor in op.getInputIndexMap().items():
            clone.connectInTensor(index, inside[tensor].id)
        for index, tensor in op.getOutputIndexMap().items():
            clone.createAndConnectOutTensor(index, body._create_tensor_id())
            inside[tensor] = clone.outTensor(index)
        clone.setup()
    main.topoCons().transferToSubgraph(ops.repeat_with_info(body, 5, state)._op, clones, True)
    for op in clones:
        op.disconnectAllInputs()
        op.disconnectAllOutputs()
        main.eraseOp(op.id)
    assert (op_types(ir.main_graph), op_types(body), body._by_ref_inputs) == (["Loop"], before, set(body.inputs))
    with popxl.Session(ir) as session:
        session.run()
    assert session.get_tensor_data(handle) == 32


def test_in_sequence_survives_rewiring(ir):
    x = popxl.variable(1.0)
    with popxl.in_sequence():
        first = ops.exp(x)._pb_tensor.getProducer()
        ops.sin(x)
    late = ops.cos(x)
    last = ops.tanh(x)._pb_tensor.getProducer()
    first.connectInTensor(0, late.id)
    ir.main_graph._pb_graph.topoCons().insert(last, late._pb_tensor.getProducer())
    assert op_types(ir.main_graph) == ["Tanh", "Cos", "Exp", "Sin"]
    with pytest.raises(popart.popart_exception, match="Go in order"):
        first.connectInTensor(3, x.id)


def test_outputs_keep_their_numbers_while_being_removed(ir):
    graph = ir.create_graph(lambda *ts: ts, *[popxl.constant(0)] * 4)._pb_graph
    for index in (0, 3, 1):
        graph.removeOutput(index)
    assert graph.getOutputIds() == [graph.getInputId(2)] == [graph.getOutputId(0)]
    assert graph.getOutputTensor(0) == graph.getInputTensor(graph.getInputIndex(graph.getInputIds()[2]))


def test_a_hand_written_gradient_graph_is_used_for_calls(ir):
    x, kinds = popxl.constant(2.0), _ir.ExpectedConnectionType
    inner, inner_grad = ir.create_graph(ops.exp, x), ir.create_graph(lambda dy, t: dy * t * 100, x, x)
    inner._pb_graph.setCanBeRecursivelyAutodiffed(False)
    outer = ir.create_graph(lambda t: ops.call(inner, t * 3), x)
    with pytest.raises(popart.popart_exception, match="marked as unsafe to autodiff"):
        autodiff(outer)
    (t,), (y,) = inner.inputs, inner.outputs
    takes = [_ir.ExpectedConnection(y.id, kinds.FwdGrad), _ir.ExpectedConnection(t.id, kinds.Fwd)]
    described = _ir.BwdGraphInfo(inner_grad._pb_graph.id, takes, [_ir.ExpectedConnection(t.id, kinds.FwdGrad)])
    own = GradGraphInfo._from_pb(ir._pb_ir, inner._pb_graph, described)
    assert [c._pb_ec for c in own.expected_inputs] == takes
    assert own.expected_inputs[1] == ExpectedConnection._from_pb(inner._pb_graph, takes[1])
    info = autodiff(outer, called_graphs_grad_info={inner: own})
    assert values(*ops.call(info.graph, 1, inputs_dict=info.inputs_dict(ops.call_with_info(outer, x)))) == [1800]


def test_the_private_session(ir):
    w = popxl.variable([1.0], name="w")
    ops.add_(w, w)
    with popxl.Session(ir) as session:
        session._pb_session.writeWeights(popart.PyWeightsIO({"w": np.float32([5])}))
        session._pb_session.weightsFromHost()
        session.run()
        session._pb_session.weightsToHost()
        session.run()
        session._pb_session.setEngineIsLoaded(False)
        session.run()
    assert (session.get_tensor_data(w), w._memmap_arr, session._full_input_shape([3])) == (20, None, (3,))


def test_groupings():
    group = popxl.Ir(8).replica_grouping(stride=2)._pb_replica_grouping
    assert (group.getNumReplicas(), group.getStride(), group.getGroupSize(), group.getNumGroups()) == (8, 2, 4, 2)
    assert (group.getGroupAt(5), group.getIndexInGroupAt(5), group.getReplicaAt(1, 2)) == (1, 2, 5)
    assert (
        group.getReplicasAt(0) == [0, 2, 4, 6]
        and group.str() == "ReplicaGrouping(numReplicas=8, stride=2, groupSize=4)"
    )
    assert group.getTranspose() == _ir.ReplicaGrouping(8, 1, 2) != _ir.ReplicaGrouping(8)
    for mistake in (
        lambda: group.getGroupAt(8),
        lambda: _ir.ReplicaGrouping(8, 3, 2),
        _ir.ReplicaGrouping(8, 2, 2).getTranspose,
    ):
        with pytest.raises(popart.popart_exception):
            mistake()
