import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.context import debug_context_frame_offset, get_current_context, op_debug_context
from popxl.errors import UndefinedValue
from popxl.ops.utils import check_in_graph, check_tensor_ipu_and_tile_set, convert_optional_float, handle_negative_axis
from tests.frontends.popxl.programs import values

A, B = np.float32([[1, 2], [3, 4]]), np.float32([[2, 1], [2, 3]])


@pytest.mark.parametrize(
    "expression",
    [
        *(f"{x} {operator} {y}" for operator in ("+", "-", "*", "/", "%", "**", "@") for x, y in ("ab", "aB", "Ab")),
        *("2 - a", "-a", "a.T", "a.transpose((1, 0))", "a.reshape((4, 1))", "a.flatten()"),
        *("a[1]", "a[-1, ::-1]", "a[:, 0]", "a[[1, 1, 0]]", "a[np.int64(0)]"),
    ],
)
def test_operators_agree_with_numpy(ir, expression):
    tensor = eval(expression, {"a": popxl.variable(A), "b": popxl.constant(B), "A": A, "B": B, "np": np})
    np.testing.assert_allclose(values(tensor)[0], eval(expression, {"a": A, "b": B, "A": A, "B": B, "np": np}), 1e-6)


def test_logic_masks_and_diagonals(ir):
    p, q = popxl.constant([True, True, False]), np.array([True, False, False])
    assert values(p & q, q & p, ~p | q, q | p) == [[1, 0, 0], [1, 0, 0], [1, 0, 1], [1, 1, 0]]
    wide = popxl.constant(np.arange(6).reshape(2, 3))
    assert values(wide[p], wide.diag(), wide.T.diag()) == [[[0, 1, 0], [3, 4, 0]], [0, 4], [0, 4]]


def test_views_see_later_writes_and_copies_do_not(ir):
    a = popxl.variable(A)
    views = a.T_, a.transpose_((0, 1)), a.reshape_((1, 4)), a.flatten_(), a.detach_()
    copies = a.reshape((2, 2)), a.detach(), a[:]
    a += 10
    assert [np.sum(value) for value in values(*views, *copies)] == [50] * 5 + [10] * 3


def test_bad_subscripts(ir):
    a = popxl.variable(A)
    for key, error in [(2, IndexError), ((0, 0, 0), ValueError), (0.5, TypeError), (True, TypeError), (A, TypeError)]:
        with pytest.raises(error):
            a[key]


def test_properties(ir):
    with popxl.name_scope("layer"):
        w, again = popxl.variable(np.zeros((2, 3)), name="w"), popxl.variable(0, name="w")
    assert (w.id, w.name, w.scope, w.ir, w.rank, w.nelms, len(w)) == ("layer/w", "layer/w", "", ir, 2, 6, 2)
    assert again.id != w.id and again != w and len({w, again, ir.main_graph.get_tensor(w.id)}) == 2
    assert repr(w) == "Variable[layer/w popxl.dtypes.float32 (2, 3)]"
    assert (w.strides(), w.strides((5, 7))) == ((12, 4), (28, 4))
    assert w.spec == popxl.TensorSpec((2, 3), popxl.float32) and hash(w.spec) == hash(w.spec.to_tuple())
    assert dict(w.spec) == w.spec.to_dict() == {"shape": (2, 3), "dtype": popxl.float32, "meta_shape": ()}
    assert len(w.spec) == 3 and "shape=(2, 3)" in repr(w.spec)
    assert w.location_info == popxl.TensorLocation(popxl.TensorStorage.OnChip, popxl.ReplicatedTensorSharding.Off)
    assert (handle_negative_axis(w, -1), convert_optional_float(1), convert_optional_float(None)) == (1, 1.0, None)
    assert popxl.__version__


def test_a_tensor_is_no_container(ir):
    scalar, tensors = popxl.variable(1), []
    for mistake, error in [(len, ValueError), (iter, TypeError), (lambda t: 1 in t, TypeError)]:
        with pytest.raises(error):
            mistake(scalar)
    with pytest.raises(ValueError, match="append"):
        tensors += scalar


def test_placement_follows_producers_consumers_calls_and_copies(ir):
    v, c = popxl.variable(1.0), popxl.constant(2.0)
    with pytest.raises(UndefinedValue):
        _ = v.ipu
    with popxl.ipu(1):
        graph = ir.create_graph(lambda x: x + 1, v)
    (y,) = ops.call(graph, v)
    moved = y.copy_to_ipu(2)
    with popxl.ipu(2), popxl.io_tiles():
        assert (get_current_context().ipu_id, get_current_context().io_tile_set) == (2, True)
        on_io = ops.io_tile_copy(moved)
    assert [t.ipu for t in (v, y, moved, on_io, v.copy_to_ipu(3, 1), c.copy_to_ipu(4, 0))] == [1, 1, 2, 2, 3, 4]
    assert (moved.tile_set, on_io.tile_set) == ("compute", "io")
    with pytest.raises(ValueError, match=r"different IPUs: lhs on 1, rhs on 2.*ipu_copy"):
        y + moved
    with pytest.raises(ValueError, match=r"different tile sets.*io_tile_copy"):
        moved + on_io
    with pytest.raises(ValueError, match="Pass `source`"):
        ops.ipu_copy(popxl.variable(0), 1)
    assert values(on_io) == [2]


def test_a_refused_op_names_the_users_line_and_leaves_the_graph_alone(ir):
    a, b = popxl.variable(np.ones((2, 3, 4))), popxl.variable(np.ones((5, 6)))
    with pytest.raises(popart.popart_exception, match=r"test_building\.py:\d+"):
        a @ b
    assert ir.main_graph.tensors == (a, b)


def test_contexts_are_restored_after_an_exception(ir):
    context = get_current_context()
    with pytest.raises(KeyError), popxl.ipu(3), popxl.name_scope("x"), popxl.in_sequence(), ir.create_empty_graph():
        assert (context.name_scopes, context.in_sequence, context.main_graph) == (("x",), True, ir.main_graph)
        assert popxl.gcg() != popxl.gmg() and context.ir == popxl.gir() == ir
        raise KeyError
    assert (context.graph, context.ipu_id, context.name_scopes, context.in_sequence) == (ir.main_graph, 0, (), None)
    with pytest.raises(RuntimeError, match="different Ir"), popxl.Ir().main_graph:
        pass


def test_there_is_no_graph_outside_a_with_block():
    with pytest.raises(RuntimeError, match=r"with ir\.main_graph"):
        popxl.variable(1)


def test_hooks_see_ops_until_they_are_removed(ir):
    @op_debug_context("doubling")
    @debug_context_frame_offset(1)
    def double(t):
        return t + t

    context, everywhere, in_main, a = get_current_context(), [], [], popxl.variable(1.0)
    handle = context.register_op_created_hook(lambda op: everywhere.append(op.opType()))
    main_handle = ir.main_graph.register_op_created_hook(lambda op: in_main.append(op.opType()))
    ops.call(ir.create_graph(double, a), a)
    context.remove_op_created_hook(handle)
    ir.main_graph.remove_op_created_hook(main_handle)
    double(a)
    assert (everywhere, in_main) == (["Add", "Call"], ["Call"])


def test_dot_checkpoints(ir, tmp_path, monkeypatch):
    ops.relu(popxl.variable(1.0, name='say "w"'))
    monkeypatch.setenv("POPART_DOT_CHECKS", "ADD: a/b")
    ir.dot_checkpoint("a/b", tmp_path / "new")
    ir.dot_checkpoint("other", tmp_path / "new")
    (file,) = (tmp_path / "new").iterdir()
    assert file.name == "a%2Fb.dot" and '"tensor say \\"w\\"" -> op0;' in file.read_text()


def test_the_context_can_be_driven_by_hand():
    context, ir = get_current_context(), popxl.Ir()
    context.push_graph(ir.main_graph)
    context.push_name_scope("outer")
    assert (popxl.get_current_graph(), popxl.get_main_graph(), popxl.get_ir()) == (ir.main_graph, ir.main_graph, ir)
    c = popxl.constant(1, name="c")
    assert (context.pop_name_scope(), context.pop_graph(), c.name) == ("outer", ir.main_graph, "outer/c")


def test_the_checks_for_custom_ops_name_their_arguments(ir):
    here = ops.relu(popxl.constant(1.0))
    with pytest.raises(ValueError, match=r"weight .* is not in the current Graph"):
        check_in_graph(ir.create_empty_graph(), weight=here)
    with pytest.raises(TypeError, match="bias must be a popxl"):
        check_in_graph(ir.main_graph, here, bias=1.0)
    with pytest.raises(ValueError, match=r"args\[0\] on 0, there on 1"):
        check_tensor_ipu_and_tile_set(here, there=here.copy_to_ipu(1))
