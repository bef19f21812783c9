import itertools

import numpy as np
import pytest

from ipusim.kernels.summing import sum_of_lines, sum_of_squares, summed
from tests.running import assert_same_bits

AXES = [axes for count in (1, 2, 3) for axes in itertools.combinations((1, 2, 3), count)]


@pytest.mark.parametrize("shape", [(3, 131, 67, 5), (2, 4099, 1, 3), (2, 70, 3, 1)])
@pytest.mark.parametrize("axes", AXES, ids=str)
def test_a_row_gets_the_right_sum_with_the_bits_that_it_gets_alone(shape, axes, rng):
    x = rng.standard_normal(shape, np.float32)
    np.testing.assert_allclose(summed(x, axes, keepdims=True), x.sum(axes, float, keepdims=True), atol=1e-3)
    np.testing.assert_allclose(sum_of_squares(x, axes), np.square(x).sum(axes, float), rtol=1e-5)
    for function in (summed, sum_of_squares):
        assert_same_bits(function(x[1:2], axes), function(x, axes)[1:2])


@pytest.mark.parametrize("add", [lambda x: summed(x, (1,)), sum_of_lines], ids=["NumPy", "compiled"])
def test_a_long_sum_over_a_leading_axis_does_not_drift(add):
    lines = 262_147
    np.testing.assert_allclose(add(np.full((2, lines, 16), 0.1, np.float32)), 0.1 * lines, rtol=3e-6)
