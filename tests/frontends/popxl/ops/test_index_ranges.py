"""An index or a label out of range stops the run, unless the program has asked for zeros."""

import pytest

import popxl
from popart import poplar_application_runtime_error
from popxl import ops
from tests.frontends.popxl.programs import values

OPS = {
    "gather": ops.gather,
    "subscript": lambda x, at: x[at],
    "scatter": lambda x, at: ops.scatter(x, at, x[:1]),
    "sparse_accumulate_": lambda x, at: ops.var_updates.sparse_accumulate_(x, x[:1], at),
    "nll_loss": lambda x, at: ops.nll_loss(x.reshape((1, 2)), at),
    "its gradient": lambda x, at: ops.nll_loss_with_softmax_grad(x.reshape((1, 2)), at)[1],
}


@pytest.mark.parametrize("name", OPS)
def test_an_index_out_of_range_is_refused(name):
    with popxl.Ir().main_graph, pytest.raises(poplar_application_runtime_error, match="2 is out of range"):
        values(OPS[name](popxl.variable([0.25, 0.75]), popxl.variable([2])))


@pytest.mark.parametrize("flags", [[True], [False, True], [True, False]])
def test_zeros_are_given_where_the_program_expects_such_indices(flags):
    with popxl.Ir().main_graph:
        x, at = popxl.variable([1.0, 2.0]), popxl.variable([2, 1])
        assert values(*(ops.gather(x, at, zero_OOR=flag) for flag in flags)) == [[0, 2]] * len(flags)


def test_the_check_adds_no_output_to_a_differentiated_graph():
    ir = popxl.Ir()
    with ir.main_graph:
        x, at = popxl.variable([1.0, 2.0]), popxl.variable([1, 1])
        graph = ir.create_graph(lambda x, at: ops.gather(x, at), x, at)
        backward = popxl.transforms.autodiff(graph)
        call = ops.call_with_info(graph, x, at)
        (y,) = call.outputs
        assert values(*ops.call(backward.graph, y, inputs_dict=backward.inputs_dict(call))) == [[0, 4]]
