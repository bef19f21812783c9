import numpy as np
import onnxruntime
import pytest

import popart
from popart._internal.ir import CollectiveOperator
from tests.frontends.popart.sessions import floats, on_device, prepared, run
from tests.poprep.onnx.text_models import parse, session_of

BRANCH = """g (float[2] x) => (float[2] y) <float[2] w = {2, 3}, float zero = {0}> {
    total = ReduceSum<keepdims = 0>(x) positive = Greater(total, zero)
    y = If(positive) <then_branch = a () => (float[2] p) { p = Mul(x, w) },
                      else_branch = b () => (float[2] q) { q = Sub(x, w) }>
    loss = ReduceSum<keepdims = 0>(y) }"""
MODELS = {
    "if": BRANCH,
    "if on a shape": """g (float[2] x) => (float[1,2] y) {
        n = Size(x) two = Constant<value_int = 2>() pair = Equal(n, two)
        y = If(pair) <then_branch = a () => (float[1,2] p) <int64[1] axes = {0}> { p = Unsqueeze(x, axes) },
                      else_branch = b () => (float[2] q) { q = Neg(x) }> }""",
    "while": """g (float[2] x) => (float[2] y) <float limit = {50}, bool go = {1}> {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[2] v) => (bool more, float[2] u) {
            u = Add(v, v) size = ReduceL1<keepdims = 0>(u) more = Less(size, limit) }> }""",
    "trip count from the data": """g (float[2] x) => (float[2] y) {
        top = ReduceMax<keepdims = 0>(x) n = Cast<to = 7>(top)
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v) => (bool same, float[2] u) {
            same = Identity(c) u = Add(v, x) }> }""",
    "nested loops with scan outputs": """g (float[2] x) => (float[2] y, float[3,2] all) <int64 n = {3}> {
        y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v) => (bool same, float[2] u, float[2] copy) {
            same = Identity(c) f = Cast<to = 1>(i) copy = Identity(v)
            u = Loop(n, "", v) <body = d (int64 j, bool e, float[2] s) => (bool also, float[2] t) {
                also = Identity(e) r = Add(s, x) t = Add(r, f) }> }> }""",
    "scan": """g (float[2] x) => (float[1] y, float[1,2] sums) <float[1] zero = {0}, int64[2] shape = {1, 2}> {
        row = Reshape(x, shape)
        y, sums = Scan(zero, row) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], body = b (float[1] s, float[1] item) => (float[1] t, float[1] u) {
                t = Add(s, item) u = Neg(t) }> }""",
    "sequences": """g (float[2] x) => (float[3] y, int64 n) <int64 last = {-1}> {
        parts = SplitToSequence<keepdims = 0>(x) item = SequenceAt(parts, last) more = SequenceInsert(parts, item, last)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(more) n = SequenceLength(more) }""",
}


@pytest.mark.parametrize("name", MODELS)
def test_each_replica_takes_its_own_path_as_in_onnxruntime(name):
    model, rows = parse(MODELS[name]), np.float32([[1, 4], [-9, -2], [2, -1], [3, 3]])
    oracle = onnxruntime.InferenceSession(model.SerializeToString())
    anchors = run(session_of(model, replicas=4), x=rows)
    for replica, row in enumerate(rows):
        for output, expected in zip(model.graph.output, oracle.run(None, {"x": row})):
            assert anchors[output.name][replica].tolist() == expected.tolist()


def test_the_gradient_follows_the_branch_taken():
    session = session_of(parse(BRANCH), ["Gradient___w"], replicas=2, loss="loss")
    assert run(session, x=np.float32([[1, 4], [-9, 2]]))["Gradient___w"].tolist() == [[1, 4], [-1, -1]]


def test_a_write_in_a_branch_in_a_loop_reaches_the_variable():
    model = parse("""g (float[1] x, bool go) => (float[1] y, float[1] old) <float[1] total = {1}, int64 n = {3}> {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[1] v) => (bool same, float[1] u) {
            same = Identity(c)
            u = If(go) <then_branch = t () => (float[1] p) {
                            s = Add(total, x) new = ai.graphcore.CopyVarUpdate(total, s) p = Add(new, total) },
                        else_branch = e () => (float[1] q) { q = Identity(v) }> }>
        old = Identity(total) }""")
    session = session_of(model, batches=3)
    anchors = run(session, x=floats(2, 5, 10), go=np.array([True, False, True]))
    assert anchors["y"].tolist() == [[12], [5], [64]]
    assert anchors["old"].tolist() == [[1], [7], [7]]
    assert on_device(session, "total") == [37]


def test_a_batch_norm_in_a_branch_trains_and_moves_its_statistics_once_if_taken():
    model = parse("""g (float[2,1] x, bool go) => (float loss)
        <float[1] scale = {1}, float[1] bias = {0}, float[1] mean = {0}, float[1] var = {1}> {
        detached = ai.graphcore.Detach(mean)
        y = If(go) <then_branch = t () => (float[2,1] p) {
                p, m, v = BatchNormalization<training_mode = 1, momentum = 0.5>(x, scale, bias, detached, var) },
                    else_branch = e () => (float[2,1] q) { q = Identity(x) }>
        loss = ReduceSum<keepdims = 0>(y) }""")
    session = session_of(model, batches=2, loss="loss")
    run(session, x=floats(1, 7, 20, 40), go=np.array([True, False]))
    assert [on_device(session, name) for name in ("mean", "var", "bias")] == [[2], [5], [-2]]


def test_a_branch_on_a_constant_reads_what_it_declares_from_its_parent():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2], "x")
    doubling, negating = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    doubling.addInputTensorFromParentGraph(x)
    doubling.addOutputTensor(doubling.aiOnnx.add([x, x]))
    negating.addOutputTensor(negating.aiOnnx.neg([x]))
    (y,) = builder.aiOnnx.logical_if([builder.aiOnnx.constant(np.array(True))], 1, negating, doubling)
    assert run(prepared(builder, [y]), x=floats(1, 2))[y].tolist() == [2, 4]


def subgraph(builder, inputs, function):
    inner = builder.createSubgraphBuilder()
    inner.setGraphName("inner")
    for output in function(inner, *(inner.addUntypedInputTensor() for _ in range(inputs))):
        inner.addOutputTensor(output)
    return inner


def test_a_callee_serves_any_shape_and_passes_gradients():
    builder = popart.Builder()
    square = subgraph(builder, 1, lambda b, a: [b.aiOnnx.mul([a, a])])
    (y,) = builder.aiGraphcore.call([builder.addInputTensor("FLOAT", [2], "x")], 1, square)
    (loss,) = builder.aiGraphcore.call([builder.aiOnnx.reducesum([y], keepdims=0)], 1, square)
    assert (builder.getTensorShape(y), builder.getTensorShape(loss)) == ([2], [])
    assert run(prepared(builder, ["Gradient___x"], loss=loss), x=floats(1, 2))["Gradient___x"].tolist() == [20, 40]


@pytest.mark.parametrize(("ipu", "text"), [(None, "does not have a virtual graph id"), (0, "does not match")])
def test_a_pipelined_callee_must_be_on_its_callers_ipu(ipu, text):
    builder = popart.Builder()
    callee = subgraph(builder, 1, lambda b, a: [b.aiOnnx.neg([a])])
    if ipu is not None:
        callee.virtualGraph("Neg:0", ipu)
    with builder.virtualGraph(1):
        outputs = builder.aiGraphcore.call([builder.addInputTensor("FLOAT", [2])], 1, callee)
    with pytest.raises(popart.popart_exception, match=f'Op\\(Neg.* in subgraph "inner" {text}'):
        prepared(builder, outputs, enablePipelining=True, virtualGraphMode=popart.VirtualGraphMode.Manual)


def test_each_call_and_iteration_draws_its_own_numbers():
    builder = popart.Builder(opsets={"ai.onnx": 11})
    draw = subgraph(builder, 0, lambda b: [b.aiOnnx.randomuniform([4])])
    body = subgraph(builder, 2, lambda b, i, go: [go, *(b.aiGraphcore.call([], 1, draw)[0] for _ in range(2))])
    outputs = builder.aiOnnx.loop([builder.aiOnnx.constant(np.array(3)), ""], 2, body)
    session = prepared(builder, outputs)
    session.setRandomSeed(0)
    assert np.unique(list(run(session).values())).size == 24


def test_a_builders_scan_keeps_the_axis():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1, 3], "x")
    body = subgraph(builder, 1, lambda b, item: [b.aiOnnx.concat([item, b.aiOnnx.neg([item])], 1)])
    (y,) = builder.aiOnnx.scan([x], 1, body, 1, scan_input_axes=[1], scan_output_axes=[1], scan_output_directions=[1])
    assert run(prepared(builder, [y]), x=floats(1, 2, 3))[y].tolist() == [[3, -3, 2, -2, 1, -1]]


def test_packed_sequences_are_padded_with_zeros_for_the_callback():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [6], "x")
    offsets, lengths, places = (builder.aiOnnx.constant(np.uint32(v)) for v in ([0, 2], [2, 3], [4, 0]))
    add_total = subgraph(builder, 1, lambda b, s: [b.aiOnnx.add([s, b.aiOnnx.reducesum([s], [1])])])
    y = builder.aiGraphcore.packedDataBlock([x, offsets, lengths, places, lengths], [3], 6, 1, add_total)
    assert run(prepared(builder, [y]), x=floats(1, 2, 3, 4, 5, 99))[y].tolist() == [15, 16, 17, 0, 4, 5]


def test_collectives_take_their_group_from_an_argument_or_a_scope():
    builder = popart.Builder()
    builder.embedReplicationFactor(4)
    x, ops = builder.addInputTensor("FLOAT", [2], "x"), builder.aiGraphcore
    total = ops.replicatedallreduce([x])
    largest = ops.replicatedallreduce([x], CollectiveOperator.Max, popart.CommGroup(popart.CommGroupType.Orthogonal, 2))
    with builder.commGroup(popart.CommGroupType.Consecutive, 2):
        shard = ops.replicatedreducescatter([x])
        (gathered,) = builder.customOp("ReplicatedAllGather", 1, "ai.graphcore", [shard], {})
    assert builder.getTensorShape(shard) == [1]
    anchors = run(prepared(builder, [total, largest, shard, gathered], replicas=4), x=floats(*range(8)))
    assert anchors[total].tolist() == [[12, 16]] * 4
    assert anchors[largest].tolist() == [[4, 5], [6, 7]] * 2
    assert anchors[shard].tolist() == [[2], [4], [10], [12]]
    assert anchors[gathered].tolist() == [[2, 4], [2, 4], [10, 12], [10, 12]]
