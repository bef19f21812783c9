import numpy as np
import pytest

from ipusim.errors import popart_exception, poplar_application_runtime_error
from ipusim.ops.debugging import Abort, PrintTensor
from tests.running import run


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (np.int32([6, 9, 12]), {}, "t: [ 6  9 12]"),
        (np.float32(0.4), {}, "t: 0.4000000"),
        (np.float16([[1, 2], [3, -4]]), {"digits": 2}, "t:\n[[ 1.0  2.0]\n [ 3.0 -4.0]]"),
        (np.float32([1e-6, 1]), {"digits": 2}, "t: [1.0e-06 1.0e+00]"),
        (np.float32([1e-6, np.nan]), {"digits": 3, "float_format": "fixed"}, "t: [0.00  nan]"),
        (np.float32([0.5, 100]), {"float_format": "none"}, "t: [0.5 100]"),
        (np.arange(9), {"threshold": 5, "edge_items": 1, "separator": ",", "brackets": ("<", ">")}, "t: <0,...,8>"),
        (np.arange(4), {"line_width": 6}, "t:\n[0 1\n 2 3]"),
        (np.zeros(0, np.float32), {}, "t: []"),
    ],
)
def test_layout(x, options, expected, capsys):
    (y,) = run(PrintTensor("t", **options), [x[None]])
    assert capsys.readouterr().err == f"{expected}\n"
    np.testing.assert_array_equal(y[0], x)


def test_prints_keep_program_order_and_label_replicas(capsys):
    def program(x):
        PrintTensor("first")(x + 1)
        return PrintTensor("second")(x)

    run(program, [np.int32([10, 20])])
    expected = ["first (replica 0): 11", "first (replica 1): 21", "second (replica 0): 10", "second (replica 1): 20"]
    assert capsys.readouterr().err.splitlines() == expected


def test_one_replica_can_abort_and_earlier_prints_still_appear(capsys):
    def program(x):
        PrintTensor("before")(x)
        Abort().apply(x)
        return PrintTensor("after")(x)

    with pytest.raises(poplar_application_runtime_error, match=r"^Abort Program"):
        run(program, [np.int32([0, 1])])
    assert capsys.readouterr().err.splitlines() == ["before (replica 0): 0", "before (replica 1): 1"]


def test_an_abort_without_a_condition_always_stops():
    with pytest.raises(poplar_application_runtime_error):
        run(lambda x: (*Abort().apply(), x), [np.int32([0])])


def test_a_negative_setting_is_refused():
    with pytest.raises(popart_exception, match="cannot be negative"):
        run(PrintTensor("t", digits=-1), [np.int32([0])])
