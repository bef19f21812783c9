import numpy as np
import pytest

import popart
import popxl
import popxl.ops as ops
from tests.frontends.popxl.programs import values


def evaluate(build):
    ir = popxl.Ir()
    with ir.main_graph:
        results = build(popxl.variable(np.array([1, 2], np.uint32)))
        streams = [popxl.d2h_stream(t.shape, t.dtype) for t in results]
        for stream, t in zip(streams, results):
            ops.host_store(stream, t)
    with popxl.Session(ir) as session:
        outputs = session.run()
    return [outputs[stream] for stream in streams]


def test_equal_seeds_give_equal_masks_and_split_seeds_do_not():
    def build(seed):
        ones = popxl.constant(np.ones(4000, np.float32))
        return [ops.dropout(ones, own, 0.75) for own in (seed, seed, *ops.split_random_seed(seed))]

    results = evaluate(build)
    np.testing.assert_array_equal(results[0], results[1])
    assert len({result.tobytes() for result in results}) == 3
    assert np.unique(results).tolist() == [0, 4]
    assert np.mean(results) == pytest.approx(1, abs=0.05)


def test_a_shaped_mask_broadcasts():
    (result,) = evaluate(lambda seed: [ops.shaped_dropout(popxl.constant(np.ones((3, 50))), seed, [50], 0.5)])
    assert np.unique(result, axis=1).tolist() == [[0, 2]] * 3
    with pytest.raises(popart.popart_exception, match="does not broadcast"):
        evaluate(lambda seed: [ops.shaped_dropout(popxl.constant(np.ones(1)), seed, [50], 0.5)])


def test_samples_have_their_distributions():
    normal, uniform = evaluate(
        lambda seed: [ops.random_normal(seed, [40_000], 3, 2), ops.random_uniform(seed, [40_000], -1, 3, popxl.float16)]
    )
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.04)
    assert uniform.dtype == np.float16
    assert np.quantile(uniform.astype(float), [0, 0.25, 1]) == pytest.approx([-1, 0, 3], abs=0.04)


def test_the_engine_option_seeds_stochastic_rounding():
    def rounded(seed):
        ir = popxl.Ir()
        ir._pb_ir.getSessionOptions().engineOptions = {"prng.enableStochasticRounding": "true", "prng.seed": seed}
        with ir.main_graph:
            return values(ops.cast(popxl.variable(np.full(100, 1 + 2**-11)), popxl.float16))

    assert rounded("1") == rounded("1") != rounded("2")
