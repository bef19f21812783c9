import re
from dataclasses import dataclass

import numpy as np
import pytest

import poprep
from poprep.testing import assert_same_on_ranks, comparison


@dataclass
class Weights:
    w: np.ndarray


def test_the_common_result_is_returned():
    assert assert_same_on_ranks(lambda x: {"twice": 2 * x}, (1, 2), 21) == {"twice": 42}


def test_the_first_rank_that_differs_is_named():
    with pytest.raises(AssertionError, match="rank 0 of 2 and rank 1 of 2 differ: result is 0 against 1"):
        assert_same_on_ranks(poprep.rank, (2,))


def compare(monkeypatch, a, b):
    monkeypatch.setattr(comparison, "run_on_ranks", lambda fn, ranks: [a, b])
    return assert_same_on_ranks(print, (2,))


@pytest.mark.parametrize(
    ("a", "b", "difference"),
    [
        (0.0, -0.0, "result is 0.0 against -0.0"),
        (1, 1.0, "result is of type int against float"),
        ([1], [1, 2], "result has 1 items against 2"),
        ({"a": 1}, {"b": 1}, "result has the keys ['a'] against ['b']"),
        (np.zeros(2), np.zeros(2, "f4"), "result is float64[2] against float32[2]"),
        (
            {"x": [Weights(np.float32([[1, 2], [3, 4]]).T)]},
            {"x": [Weights(np.float32([[1, 3.0000002], [2, 4]]))]},
            "result['x'][0].w[0, 1] is 3.0 against 3.0000002 (1 of 4 elements differ)",
        ),
    ],
)
def test_the_first_difference_is_described(monkeypatch, a, b, difference):
    with pytest.raises(AssertionError, match=re.escape(difference)):
        compare(monkeypatch, a, b)


def test_nans_are_equal_whatever_their_sign(monkeypatch):
    assert np.isnan(compare(monkeypatch, np.float16([np.nan]), -np.float16([np.nan]))).all()


def test_one_rank_alone_is_no_comparison():
    with pytest.raises(ValueError, match="nothing to compare"):
        assert_same_on_ranks(poprep.rank, (1,))
