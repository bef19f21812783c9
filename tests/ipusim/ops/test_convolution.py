"""What rows cannot cover: every geometry of a window, threads, and ties in a max pool."""

import itertools

import numpy as np
import pytest

from ipusim.eager import evaluate
from ipusim.kernels import winograd
from ipusim.ops.convolution import Conv, ConvFilterGrad, ConvTranspose
from ipusim.ops.pooling import MaxPool, MaxPoolGrad
from ipusim.ops.windows import Sliding
from tests.running import assert_same_bits


def test_all_three_kernels_match_a_dense_matrix_for_every_small_window():
    rng = np.random.default_rng(0)
    for kernel, stride, dilation, before, after in itertools.product(
        (1, 2, 4), (1, 2, 3, 4), (1, 2, 3), *[(-1, 0, 5)] * 2
    ):
        window, _ = Sliding([stride], [dilation], [before, after]).over((12,), (kernel,))
        read = np.add.outer(np.arange(*window.positions) * stride - before, np.arange(kernel) * dilation)
        reads = read[..., None] == np.arange(12)
        x, w, dy = (rng.integers(-9, 9, s).astype(float) for s in [(2, 12, 3), (kernel, 3, 2), (2, len(read), 2)])
        assert np.array_equal(*evaluate(Conv(window), [x, w]), np.einsum("pki,nic,kco->npo", reads, x, w))
        assert np.array_equal(*evaluate(ConvTranspose(window), [dy, w.mT]), np.einsum("pki,npo,kco->nic", reads, dy, w))
        assert np.array_equal(*evaluate(ConvFilterGrad(window), [x, dy]), np.einsum("pki,nic,npo->kco", reads, x, dy))


@pytest.mark.parametrize("stride", [1, 2])
def test_threads_change_no_bit(stride, monkeypatch):
    window, _ = Sliding([stride, 1], pads=[1] * 4).over((45, 39), (3, 3))
    assert winograd.pays(window, 1, 5, 33) == (stride == 1)
    rng = np.random.default_rng(0)
    x, w, dy = (
        rng.standard_normal(s, np.float32) for s in [(5, 45, 39, 33), (3, 3, 33, 33), (5, *window.positions, 33)]
    )
    for op, inputs in [(Conv, [x, w]), (ConvTranspose, [dy, w]), (ConvFilterGrad, [x, dy])]:
        results = []
        for threads in "13":
            monkeypatch.setenv("POPREP_THREADS", threads)
            results += evaluate(op(window), inputs)
        assert_same_bits(*results)


def test_an_empty_batch_has_a_filter_gradient_of_zero():
    window, _ = Sliding().over((4,), (2,))
    (y,) = evaluate(Conv(window), [np.ones((0, 4, 3)), np.ones((2, 3, 5))])
    (dw,) = evaluate(ConvFilterGrad(window), [np.ones((0, 4, 3)), y])
    assert y.shape == (0, 3, 5)
    assert np.array_equal(dw, np.zeros((2, 3, 5)))


def test_the_first_of_equal_maxima_gets_the_whole_gradient():
    window, _ = Sliding([2], pads=[1, 0]).over((5,), (2,))
    x, dy = np.reshape([-np.inf, 7, 7, 1, 2], (1, 5, 1)), np.reshape([3, np.inf, 5], (1, 3, 1))
    (dx,) = evaluate(MaxPoolGrad(window), [dy, x, *evaluate(MaxPool(window), [x])])
    assert dx.ravel().tolist() == [3, np.inf, 0, 0, 5]
