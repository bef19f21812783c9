"""The stand-ins for popxl-addons' C++ ops, called as popxl-addons calls them, against plain formulas."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import popart._internal.ir as _ir
import popxl
from ipusim.errors import popart_exception
from poprep.addons.bindings import stand_in
from poprep.addons.ops import RotaryHalves
from popxl import ops
from popxl.context import get_current_context
from popxl.fp8_utils import host_fp8_mse_scale_pb
from popxl.ops.collectives.collectives import to_collective_op
from tests.frontends.popxl.programs import per_replica, values

REPLICAS = 4
GROUPS = [[0, 2], [1, 3]]
"""Those of `pairs()`."""


@pytest.fixture(autouse=True)
def ir():
    made = popxl.Ir(REPLICAS)
    with made.main_graph:
        yield made


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def pairs():
    return popxl.gir().replica_grouping(stride=2, group_size=2)._pb_replica_grouping


def binding(module, name):
    return stand_in(f"popxl_addons.ops.{module}", name)


def function(module, name, *arguments, outputs=1):
    """The binding as a function of tensors, which returns the first output."""
    create = binding(module, name).createOpInGraph

    def call(*tensors):
        context, graph = get_current_context(), popxl.gcg()
        ids = {index: graph._create_tensor_id(f"out{index}") for index in range(outputs)}
        inputs = {index: tensor.id for index, tensor in enumerate(tensors)}
        op = create(graph._pb_graph, inputs, ids, *arguments, context._get_op_settings(name))
        context._op_created(op)
        return popxl.Tensor._from_pb_tensor(op.outTensor(0))

    return call


def forward_and_backward(call, inputs, dy):
    """The output, then the gradient of each input that has one. Every array has a row for each replica."""
    ir, tensors = popxl.gir(), [per_replica(x) for x in inputs]
    graph = ir.create_graph(call, *tensors)
    info = popxl.transforms.autodiff(graph)
    site = ops.call_with_info(graph, *tensors)
    gradients = ops.call(info.graph, per_replica(dy), inputs_dict=info.inputs_dict(site))
    for each in ir._pb_ir.getAllGraphs():
        ir._pb_ir.applyPreAliasPatterns(each)
    return list(map(np.array, values(site.outputs[0], *gradients)))


def check_against(formula, call, inputs, differentiated):
    """`formula` maps all replicas' inputs to all their outputs. Gradients are checked along a random direction."""
    expected = formula(*inputs)
    dy = normal(*expected.shape)
    y, *gradients = forward_and_backward(call, inputs, dy)
    assert_allclose(y, expected, rtol=1e-5, atol=1e-5)
    for index, gradient in zip(differentiated, gradients, strict=True):
        step = 1e-5 * normal(1, *gradient.shape)[0].astype(np.float64)
        above, below = (formula(*inputs[:index], inputs[index] + s, *inputs[index + 1 :]) for s in (step, -step))
        assert np.vdot(gradient, step) == pytest.approx(np.vdot(dy, above - below) / 2, rel=1e-4)


def group_sum(x):
    return np.tile(x[:2] + x[2:], (2,) + (1,) * (x.ndim - 1))


def all_reduce(strided, operator, *flags):
    if strided:
        arguments = to_collective_op(operator), 2, 2, *flags
        return function("replicated_all_reduce_strided_binding", "ReplicatedAllReduceStridedOp", *arguments)
    arguments = to_collective_op(operator), pairs(), *flags
    return function("replicated_all_reduce_TP_binding", "ReplicatedAllReduceTPOp", *arguments)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(("same_inputs", "same_gradients"), [(False, False), (True, False), (False, True)])
def test_all_reduce_skips_what_is_declared_identical(strided, same_inputs, same_gradients):
    x, dy = normal(4, 3), normal(4, 3) + 1
    y, dx = forward_and_backward(all_reduce(strided, "add", same_inputs, same_gradients), [x], dy)
    assert_array_equal(y, x if same_inputs else group_sum(x))
    assert_array_equal(dx, dy if same_gradients else group_sum(dy))


def test_all_reduce_operators():
    check_against(lambda x: group_sum(x) / 2, all_reduce(True, "mean", False, False), [normal(4, 3)], [0])
    with pytest.raises(popart_exception, match="takes 'add', not 'mean'"):
        all_reduce(False, "mean", False, False)(per_replica(normal(4, 3)))


def test_an_all_reduce_of_identical_inputs_needs_its_pattern(ir):
    y = all_reduce(True, "add", True, False)(per_replica(normal(4, 3)))
    ir._pb_ir.setPatterns(_ir.patterns.Patterns(_ir.patterns.PatternsLevel.Minimal))
    ir._pb_ir.applyPreAliasPatterns(ir.main_graph._pb_graph)
    assert y._pb_tensor.getProducer().opType() == "AllReduceStrided"
    with pytest.raises(popart_exception, match="apply_pre_alias_patterns"):
        values(y)


def reduce_scatter(operator, sharding):
    arguments = to_collective_op(operator), 2, 2, sharding
    return function("replicated_reduce_scatter_strided_binding", "ReplicatedReduceScatterStridedOp", *arguments)


def all_gather():
    return function("replicated_all_gather_strided_binding", "ReplicatedAllGatherStridedOp", 2, 2)


@pytest.mark.parametrize(("operator", "factor"), [("add", 1), ("mean", 0.5)])
def test_reduce_scatter_pads_the_last_shard(operator, factor):
    def formula(x):
        padded = np.pad(group_sum(x) * factor, [(0, 0), (0, 1)])
        return np.concatenate([padded[:2, :3], padded[2:, 3:]])

    check_against(formula, reduce_scatter(operator, False), [normal(4, 5)], [0])


def test_all_gather_is_flat_and_each_member_keeps_its_part_of_the_gradient():
    x, dy = normal(4, 2, 1), normal(4, 4)
    y, dx = forward_and_backward(all_gather(), [x], dy)
    assert_array_equal(y, [x[group].ravel() for group in GROUPS] * 2)
    assert_array_equal(dx[..., 0], [*dy[:2, :2], *dy[2:, 2:]])


def test_gathering_shards_drops_their_padding():
    x = normal(4, 3, 3)
    shard = reduce_scatter("add", True)(per_replica(x))
    assert (shard.shape, shard.meta_shape) == ((5,), (3, 3))
    assert_array_equal(values(all_gather()(shard))[0], group_sum(x).reshape(4, 9))


def test_linear_layout_copies():
    params = binding("linear_layout_impl", "LinearLayoutParams")(2)
    check_against(lambda x: x, function("linear_layout_impl", "LinearLayoutOp", params), [normal(4, 2, 3)], [0])


def test_grad_reduce_square_add():
    call = function("grad_reduce_square_add_binding", "GradReduceSquareAddOp")
    check_against(lambda x, scale: (x * x).sum((1, 2)) * scale, call, [normal(4, 2, 3), normal(4)], [0, 1])
    beyond_half = call(popxl.constant([300, 400], popxl.float16), popxl.constant(2.0))
    assert (beyond_half.dtype, values(beyond_half)) == (popxl.float32, [[500_000] * 4])


@pytest.mark.parametrize(("rotated", "table_batch"), [(6, 1), (4, 2)])
def test_rotary_embedding_multiplies_complex_pairs(rotated, table_batch):
    def formula(x, sin, cos):
        z = (x[..., 0:rotated:2] + 1j * x[..., 1:rotated:2]) * (cos + 1j * sin)[:, :, :, None]
        return np.concatenate([np.stack([z.real, z.imag], -1).reshape(*x.shape[:-1], -1), x[..., rotated:]], -1)

    angles = normal(4, table_batch, 3, rotated // 2)
    call = function("rotary_pos_embed_binding", "RotaryPosEmbedOp", rotated)
    check_against(formula, call, [normal(4, 2, 3, 5, 6), np.sin(angles), np.cos(angles)], [0])


def test_the_rotary_embedding_of_llama_pairs_the_halves():
    def formula(x, sin, cos):
        z = (x[..., :2] + 1j * x[..., 2:4]) * (cos + 1j * sin)[:, :, :, None]
        return np.concatenate([z.real, z.imag, x[..., 4:]], -1)

    angles = normal(4, 1, 3, 2)
    check_against(formula, RotaryHalves(4).__call__, [normal(4, 2, 3, 5, 6), np.sin(angles), np.cos(angles)], [0])


def test_layer_norm_over_a_group():
    def formula(x, scale, bias):
        centred = x - group_sum(x.mean(-1, keepdims=True)) / 2
        variance = group_sum((centred**2).mean(-1, keepdims=True)) / 2
        return centred / np.sqrt(variance + 0.1) * scale[:, None] + bias[:, None]

    call = function("layer_norm_distributed_binding", "LayerNormDistributedOp", 0.1, pairs(), outputs=3)
    check_against(formula, call, [normal(4, 3, 5), normal(4, 5), normal(4, 5) + 1], [0, 1, 2])


def cross_entropy(logits, labels, dy):
    """The losses and the gradient of the logits."""
    softmax, hot = scipy.special.softmax(logits.astype(np.float64), -1), np.eye(logits.shape[-1])[labels]
    return -np.log((softmax * hot).sum(-1)), (softmax - hot) * dy[..., None]


@pytest.mark.parametrize("label_type", [np.int32, np.uint32])
def test_cross_entropy_over_a_group(label_type):
    logits, labels, dy = normal(2, 3, 8) + 100, np.array([[0, 3, 4], [7, 1, 5]]), normal(2, 3)
    shards = [np.concatenate(np.split(logits, 2, -1)), np.concatenate([labels, labels - 4]).astype(label_type)]
    call = function("crossentropysharded_binding", "CrossEntropyShardedOp", pairs(), 0.4, outputs=2)
    loss, gradient = forward_and_backward(call, shards, np.tile(dy, (2, 1)))
    expected_loss, expected_gradient = cross_entropy(logits, labels, dy)
    assert_allclose(loss, np.tile(expected_loss, (2, 1)), rtol=1e-5)
    assert_allclose(np.concatenate(np.split(gradient, 2), -1), expected_gradient, atol=1e-6)


@pytest.mark.parametrize("label_type", [np.int32, np.uint32])
def test_cross_entropy_over_ipus_with_uneven_shards(ir, label_type):
    logits, labels, dy = normal(4, 3, 5), np.tile([0, 3, 4], (4, 1)).astype(label_type), normal(4, 3)
    call = function("crossentropysharded_wr_binding", "CrossEntropyShardedOp", [1, 0], outputs=3)
    loss, *gradients = forward_and_backward(call, [logits[..., :3], logits[..., 3:], labels, labels], dy)
    expected_loss, expected_gradient = cross_entropy(logits, labels, dy)
    assert_allclose(loss, expected_loss, rtol=1e-5)
    assert_allclose(np.concatenate(gradients, -1), expected_gradient, atol=1e-6)
    forward, backward = ir.main_graph._pb_graph.getCalledGraphs()
    for graph, ipus in ((forward, [1, 1, 0]), (backward, [1, 0])):
        assert [y.ipu for y in popxl.Graph._from_pb(graph).outputs] == ipus


def test_sparse_matmul():
    dense = np.float32([[0, 2, 0, 0], [0, 0, 0, 0], [3, 0, -1, 0]])
    csr = scipy.sparse.csr_array(dense)
    params = binding("dense_sparse_matmul_impl", "DenseSparseMatMulParams")(csr.data, csr.indices, csr.indptr, 4)
    call = function("dense_sparse_matmul_impl", "DenseSparseMatMulOp", params)
    check_against(lambda x: x @ dense, call, [normal(4, 1, 2, 3)], [0])
    half = call(popxl.constant([[1, 2, 3]], popxl.float16))
    assert (half.dtype, values(half)[0][0]) == (popxl.float16, [[9, 2, -3, 0]])
    params = binding("dense_sparse_matmul_impl", "DenseSparseMatMulParams")(csr.data, csr.indices, csr.indptr, 2)
    call = function("dense_sparse_matmul_impl", "DenseSparseMatMulOp", params)
    with pytest.raises(popart_exception, match="has a column 2"):
        call(popxl.constant(normal(2, 3)))


def test_group_quantize_decompress():
    packed = np.tile(np.uint16([[[0x0123], [0xFEA0]]]), (4, 1, 1, 1))
    codes = np.array([[0, 1, 2, 3], [15, 14, 10, 0]])
    call = function("group_quantize_decompress_binding", "GroupQuantizeDecompressOp")
    inputs = [packed, normal(4, 1, 2, 1), normal(4, 1, 2, 1) + 1]
    check_against(lambda _, scale, bias: (codes * scale + bias).reshape(4, 1, 8), call, inputs, [1, 2])


@pytest.mark.parametrize(("x", "scale"), [([2**-10, 240], 0), ([2**-5, -240 * 32], -5), ([40, 50], -7)])
def test_the_float8_scale_fits_the_data_to_the_format_as_the_host_does(x, scale):
    # F143 has 18 binades from 2**-10, which the scale 2**31 moves down to number 85 of float32's.
    params = binding("fp8_mse_scale_impl", "Fp8ScalingBiasParams")(85, 18, 2.0**-14)
    y = function("fp8_mse_scale_impl", "Fp8FindBestScaleOp", params)(popxl.constant(x, popxl.float32))
    assert values(y) == [[scale] * 4]
    assert host_fp8_mse_scale_pb(np.float32(x), popxl.float8_143) == scale


@pytest.mark.parametrize(
    ("module", "name", "arguments", "shapes", "message"),
    [
        ("rotary_pos_embed_binding", "RotaryPosEmbedOp", [3], [(1, 2, 1, 4), (1, 2, 2), (1, 2, 2)], "multiple of 2"),
        ("rotary_pos_embed_binding", "RotaryPosEmbedOp", [4], [(1, 2, 1, 4), (1, 3, 2), (1, 2, 2)], "broadcast to"),
        ("grad_reduce_square_add_binding", "GradReduceSquareAddOp", [], [(3,), (2,)], "must be one number"),
        ("group_quantize_decompress_binding", "GroupQuantizeDecompressOp", [], [(1, 1, 1)] * 3, "must be uint16"),
        ("crossentropysharded_wr_binding", "CrossEntropyShardedOp", [[0]], [(2, 2, 2), (2,)], "Flatten"),
    ],
)
def test_wrong_inputs_are_refused(module, name, arguments, shapes, message):
    with pytest.raises(popart_exception, match=message):
        function(module, name, *arguments)(*(popxl.constant(normal(*shape)) for shape in shapes))
