import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ipusim.kernels.products import multiply
from tests.running import assert_same_bits


def laid_out(x, transposed):
    return np.ascontiguousarray(x.mT).mT if transposed else x


def product(a, b):
    return multiply(a, b[None], np.empty((len(a), b.shape[1]), np.float32))


lengths = st.sampled_from([1, 2, 5, 8, 17, 33, 64, 131, 256, 257, 530])


@given(m=lengths, k=lengths, n=lengths, transposed=st.tuples(st.booleans(), st.booleans()), batch=st.integers(1, 2))
@example(m=131, k=530, n=257, transposed=(True, True), batch=2)
def test_a_product_of_whole_numbers_is_exact_and_stays_in_its_view(m, k, n, transposed, batch):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype(np.float32) for shape in [(2, m, k), (batch, k, n)])
    framed = np.full((2, m + 2, n + 2), np.nan, np.float32)
    multiply(laid_out(a, transposed[0]), laid_out(b, transposed[1])[:, None], framed[:, 1:-1, 1:-1])
    np.testing.assert_array_equal(framed, np.pad(a @ b, ((0, 0), (1, 1), (1, 1)), constant_values=np.nan))


def test_an_element_has_the_same_bits_in_any_layout_and_company(monkeypatch, rng):
    a, b = rng.standard_normal((501, 300), np.float32), rng.standard_normal((300, 270), np.float32)
    monkeypatch.setenv("POPREP_THREADS", "1")
    whole = product(a, b)
    np.testing.assert_allclose(whole, a.astype(float) @ b, atol=1e-4)
    assert_same_bits(product(a[7:8], b[:, 3:8]), whole[7:8, 3:8])
    assert_same_bits(product(b.T, a.T), whole.T)
    for threads in "237":
        monkeypatch.setenv("POPREP_THREADS", threads)
        assert_same_bits(product(a, b), whole)
        assert_same_bits(product(laid_out(a, True), laid_out(b, True)), whole)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_rows_get_the_bits_that_they_have_among_many(rows, transposed, rng):
    a, b = rng.standard_normal((9, 531), np.float32), laid_out(rng.standard_normal((531, 4133), np.float32), transposed)
    assert_same_bits(product(a[:rows], b), product(a, b)[:rows])


def test_an_infinite_factor_spoils_only_its_own_row_and_column():
    a, b = np.ones((67, 9), np.float32), np.ones((9, 261), np.float32)
    a[-1, -1] = b[0, -1] = np.inf
    expected = np.full((67, 261), 9, np.float32)
    expected[-1] = expected[:, -1] = np.inf
    for transposed in (False, True):
        assert_same_bits(product(laid_out(a, transposed), laid_out(b, transposed)), expected)
