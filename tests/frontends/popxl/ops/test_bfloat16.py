"""Every op gives in bfloat16 what it gives in float32, to bfloat16's precision. So does its gradient."""

import inspect

import ml_dtypes
import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.ops import collectives, var_updates
from popxl.transforms import autodiff
from tests.frontends.popxl.ops.evaluating import ints
from tests.frontends.popxl.programs import per_replica, store

DATA = np.random.default_rng(0).permutation(np.arange(1, 33)).reshape(2, 4, 4) / 16


def seed():
    return popxl.constant([1, 2], popxl.uint32)


def image(t):
    return t.reshape((1, 1, 4, 4))


def float8(t):
    return ops.pow2scale_cast_to_fp8(t, ints(1), popxl.float8_143)


def through_remote_memory(t):
    buffer = popxl.remote_buffer(t.shape, t.dtype)
    ops.remote_store(buffer, 0, t)
    return ops.remote_load(buffer, 0) + ops.remote_load_(buffer, 0, t * 0)


UNARY = (
    "abs argmax argmin ceil cos cumsum detach detach_ exp exp_ flatten flatten_ floor gelu gelu_ geluerf geluerf_ "
    "identity io_tile_copy isfinite isinf isnan l1 l2 lamb_square log log2 logical_not logsum logsumexp max mean "
    "median min negate print_tensor prod relu relu_ rename sign sin sqrt squeeze sum sumsquare swish swish_ tanh "
    "transpose transpose_ accumulator_zero_ replica_sharded_slice replicated_all_gather replicated_all_reduce "
    "replicated_all_reduce_ replicated_reduce_scatter replicated_slice"
)
BINARY = (
    "add add_ div equal fmod greater logical_and logical_or matmul maximum mul pow scaled_add scaled_add_ sub "
    "accumulate_ accumulate_square_ copy_var_update_"
)
ARGUMENTS = {
    **dict.fromkeys(UNARY.split(), lambda t: [t]),
    **dict.fromkeys(BINARY.split(), lambda t: [t, t.T]),
    **dict.fromkeys(["clamp", "clip"], lambda t: [t, 0.53125, 1.53125]),
    **dict.fromkeys(["concat", "concat_"], lambda t: [[t, t.T]]),
    **dict.fromkeys(["reshape", "reshape_"], lambda t: [t, (2, 8)]),
    **dict.fromkeys(["slice", "slice_", "increment_mod", "increment_mod_"], lambda t: [t, 1, 2]),
    **dict.fromkeys(["softmax", "ipu_copy"], lambda t: [t, 1]),
    **dict.fromkeys(["split", "subsample", "accumulator_scale_"], lambda t: [t, 2]),
    **dict.fromkeys(["gather", "tied_gather"], lambda t: [t, ints([3, 0, 3])]),
    **dict.fromkeys(["average_pool", "max_pool"], lambda t: [image(t), (2, 2)]),
    **dict.fromkeys(["conv", "conv_transpose"], lambda t: [image(t), image(t)[:, :, :2, :2]]),
    **dict.fromkeys(["nll_loss", "nll_loss_with_softmax_grad"], lambda t: [t / 4, ints([0, 3, 1, 1])]),
    **dict.fromkeys(["dynamic_update", "dynamic_update_"], lambda t: [t, ints([1]), t[2:], [0], [2], False]),
    **dict.fromkeys(["random_normal", "random_uniform"], lambda t: [seed(), (4,), 0, 1, t.dtype]),
    **dict.fromkeys(
        ["accumulate_mean_", "accumulate_moving_average_", "accumulate_moving_average_square_"],
        lambda t: [t, t.T, t[0, 0] / 4],
    ),
    **dict.fromkeys(["adam_updater", "lamb_updater"], lambda t: [t, t.T, t * 2, t[0, 0] * 0, 0.5, 0.5, 0.75]),
    **dict.fromkeys(
        ["all_reduce", "all_reduce_identical_inputs", "all_reduce_identical_grad_inputs"], lambda t: [[t, t.T], [0, 1]]
    ),
    **dict.fromkeys(["scatter_reduce", "grouped_scatter_reduce"], lambda t: [t, ints([0, 3, 1, 1]), "sum"]),
    "adamax_updater": lambda t: [t, t.T, t * 2, t[0, 0] * 0, 0.5],
    "adam_var_update": lambda t: [t, t.T, t[0, 0], t[0, 1], 0.125],
    "batch_norm_inference": lambda t: [t, t[0], t[1], t[2], t[3]],
    "cast": lambda t: [t, popxl.float16],
    "dropout": lambda t: [t, seed(), 0.5],
    "dynamic_slice": lambda t: [t, ints([1]), [0], [2], False],
    "group_norm": lambda t: [t, t[0], t[1], 1],
    "groupedgather": lambda t: [t, ints([[0], [3], [1], [1]]), 1, 4],
    "histogram": lambda t: [t, [0.5, 1], False],
    "init": lambda t: [(2,), t.dtype],
    "interpolate": lambda t: [image(t), (1, 1, 2, 2), "linear"],
    "layer_norm": lambda t: [t, t[0], t[1]],
    "onehot": lambda t: [ints([2, 0]), ints(3), t[0, :2], 1],
    "pow2scale_cast_from_fp8": lambda t: [float8(t), ints(-1), t.dtype],
    "roi_align": lambda t: [image(t), popxl.constant([[0, 0, 3, 2]], t.dtype), ints([0]), (2, 2), 1, 1],
    "scatter": lambda t: [t, ints([[0, 3, 1, 1]]), t[:1]],
    "shaped_dropout": lambda t: [t, seed(), (4,), 0.5],
    "sparse_accumulate_": lambda t: [t, t[:2], ints([3, 3])],
    "topk": lambda t: [t, 2, 1, True, True],
    "where": lambda t: [ops.greater(t, t.T), t, 3],
}
TESTED_ELSEWHERE_OR_TAKING_NO_WIDE_FLOAT = (
    "call call_with_info conditional conditional_with_info conv_pow2scaled conv_transpose_pow2scaled "
    "create_random_seed host_load host_store matmul_pow2scaled pow2scale_cast_to_fp8 remote_code_load remote_load "
    "remote_load_ remote_store repeat repeat_with_info split_random_seed"
)
FUNCTIONS = {
    name: function
    for module in (ops, collectives, var_updates)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__.startswith(module.__name__) and name[0] != "_"
}


def results(function, dtype):
    """The function's results on two replicas, then the gradient of the first if it has one."""
    ir = popxl.Ir(2)
    with ir.main_graph:
        x = per_replica(DATA, dtype)
        graph = ir.create_graph(lambda t: function(t * 1), x)
        try:
            info = autodiff(graph, graph.outputs[:1], graph.inputs)
        except popart.popart_exception:
            info = None
        count = len(ir.create_graph(lambda t: function(t * 1), x).outputs)
        site = ops.call_with_info(graph, x)
        outputs = list(site.outputs[:count])
        if info:
            dy = np.arange(outputs[0].nelms).reshape(outputs[0].shape) % 3 + 1
            outputs += ops.call(info.graph, dy, inputs_dict=info.inputs_dict(site))
        streams = [store(y) for y in outputs]
    with popxl.Session(ir) as session:
        return list(map(session.run().get, streams))


def assert_alike(function):
    for narrow, wide in zip(results(function, popxl.bfloat16), results(function, popxl.float32), strict=True):
        assert narrow.dtype in (ml_dtypes.bfloat16, wide.dtype)
        scale = np.abs(wide.astype(float)).max()
        np.testing.assert_allclose(narrow.astype(float), wide.astype(float), rtol=0, atol=scale / 64)


def test_every_op_has_a_row():
    assert FUNCTIONS.keys() == {*ARGUMENTS, *TESTED_ELSEWHERE_OR_TAKING_NO_WIDE_FLOAT.split()}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_op(name):
    assert_alike(lambda t: FUNCTIONS[name](*ARGUMENTS[name](t)))


def test_remote_memory_and_control_flow():
    def function(t):
        double = t.ir.create_graph(lambda u: u + u, t)
        return ops.conditional(t[0, 0], double, double, ops.repeat(double, 2, through_remote_memory(t)), [t])

    assert_alike(function)


def test_results_are_rounded_and_host_data_is_converted(ir):
    variable = popxl.variable([256.0, 1.0], popxl.bfloat16)
    source = popxl.h2d_stream((2,), popxl.bfloat16)
    variable += ops.host_load(source)
    with popxl.Session(ir) as session:
        session.run({source: [1, 1]})
        assert session.get_tensor_data(variable).tolist() == [256, 2]
        session.write_variable_data(variable, np.array([3, 4], ml_dtypes.bfloat16))
        session.run({source: np.array([0.5, 2.0**100], ml_dtypes.bfloat16)})
    assert session.get_tensor_data(variable).tolist() == [3.5, 2.0**100]


def test_host_casts_to_and_from_float8():
    narrow = popxl.fp8_utils.host_pow2scale_cast_to_fp8(np.array([1.5], ml_dtypes.bfloat16), popxl.float8_143, 1)
    wide = popxl.fp8_utils.host_pow2scale_cast_from_fp8(narrow, popxl.bfloat16)
    assert (wide.dtype, wide.tolist()) == (ml_dtypes.bfloat16, [3])


def test_pytorch_tensors_keep_their_bits():
    torch = pytest.importorskip("torch")
    array = popxl.utils.to_numpy(torch.tensor([[1.5, 2**100]], dtype=torch.bfloat16).T)
    assert (array.dtype, array.tolist()) == (ml_dtypes.bfloat16, [[1.5], [2.0**100]])
