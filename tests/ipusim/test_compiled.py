import numpy as np
import pytest
from scipy.special import expit

from collectives.tree import tree_reduce
from ipusim.compiled.formulas import Lanes, evaluate
from ipusim.compiled.outer_products import outer_products, sum_of_outer_products
from tests.running import assert_same_bits


def test_the_sigmoid_is_accurate_over_the_whole_range():
    x = np.concatenate([np.linspace(-120, 120, 100_001), [-3e38, 3e38, -np.inf, np.inf, np.nan]]).astype(np.float32)
    np.testing.assert_allclose(evaluate(Lanes.sigmoid, x), expit(x.astype(np.float64)), rtol=3e-7, atol=2e-38)


def test_an_element_has_the_same_bits_in_a_vector_and_in_the_remainder(rng):
    x = rng.standard_normal(200, np.float32) * 5
    assert_same_bits(evaluate(Lanes.sigmoid, x), np.concatenate([evaluate(Lanes.sigmoid, one) for one in x[:, None]]))


@pytest.mark.parametrize("members", [1, 2, 32])
def test_outer_products_are_summed_in_the_order_of_the_tree(members, rng):
    a, b = rng.standard_normal((members, 37, 3), np.float32), rng.standard_normal((members, 3, 70), np.float32)
    products = outer_products(a, b)
    np.testing.assert_allclose(products, a @ b, atol=1e-5)
    assert_same_bits(sum_of_outer_products(a, b, None), tree_reduce(products, np.add))
