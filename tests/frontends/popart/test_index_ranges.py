"""An index or a label out of range stops the run."""

import numpy as np
import pytest

import popart
from tests.frontends.popart.sessions import floats, on_device, prepared, run

OPS = {
    "gather": lambda b, x, at: b.aiOnnx.gather([x, at]),
    "scatter": lambda b, x, at: b.aiOnnx.scatter([x, at, b.aiOnnx.constant(floats(7))]),
    "scatterreduce": lambda b, x, at: b.aiGraphcore.scatterreduce([b.aiOnnx.constant(floats(7)), at], axis_size=3),
}


@pytest.mark.parametrize("name", OPS)
def test_an_index_may_count_from_the_end_but_not_pass_it(name):
    builder = popart.Builder()
    y = OPS[name](builder, builder.aiOnnx.constant(floats(1, 2, 7)), builder.addInputTensor("INT32", [1], "at"))
    session = prepared(builder, [y])
    assert run(session, at=np.int32([-1]))[y][-1] == 7
    for index in (3, -4):
        with pytest.raises(popart.poplar_application_runtime_error, match=f"index {index} is out of range"):
            run(session, at=np.int32([index]))


def test_a_label_is_checked_even_if_only_the_gradient_reads_it():
    builder = popart.Builder()
    probabilities = builder.aiOnnx.softmax([builder.addInitializedInputTensor(np.zeros((1, 2), np.float32), "w")])
    labels = builder.addInputTensor("UINT32", [1], "labels")
    loss = builder.aiGraphcore.nllloss([probabilities, labels], ignoreIndex=-1)
    session = prepared(builder, [probabilities], loss=loss)
    with pytest.raises(popart.poplar_application_runtime_error, match="label 2 is out of range"):
        run(session, labels=np.uint32([2]))
    run(session, labels=np.uint32([2**32 - 1]))
    assert on_device(session) == [[0, 0]]
    assert run(prepared(builder, [labels], loss=loss), labels=np.uint32([2]))[labels] == 2  # It only tests feeding.
