import numpy as np
import pytest

from ipusim.formats import round_to, to_float8
from ipusim.ops.random import StochasticRound, dropout
from ipusim.types import FLOAT8_143, FLOAT16, FORMATS, HALVES
from tests.running import assert_same_bits, run


def test_rounding_to_half_equals_numpys_cast_at_and_around_every_tie():
    halves = np.arange(0x7BFF + 1, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(1e9))])
    x = np.concatenate([x, -x])
    assert_same_bits(round_to(x, FLOAT16), x.astype(np.float16).astype(np.float32))


def test_half_overflow_clips_or_gives_nan_but_infinity_stays():
    x = np.array([65519, 65520, -3e38, np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(round_to(x, FLOAT16), [65504, 65504, -65504, np.inf, np.nan])
    np.testing.assert_array_equal(round_to(x, FLOAT16, "nan"), [65504, np.nan, np.nan, np.inf, np.nan])


def test_float8_scaling_and_overflow():
    x = np.array([0.375, 125, np.inf], np.float32)
    assert to_float8(x, FLOAT8_143, 1, nan_on_overflow=False).view(np.uint8).tolist() == [0x3C, 0x7F, 0x80]
    assert to_float8(x, FLOAT8_143, 1, nan_on_overflow=True).view(np.uint8).tolist() == [0x3C, 0x80, 0x80]


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_format_rounds_as_its_cast_does_at_and_around_every_tie(dtype):
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    ties = values[:-1] / 2 + values[1:] / 2
    x = np.concatenate([values, ties, *(np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf))])
    if dtype != FLOAT16:  # Which alone clips.
        x = np.concatenate([x, np.float32([np.inf, -np.inf, np.nan, 3.4e38, -3.4e38])])
    assert_same_bits(round_to(x, dtype), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("value", [1.0003, -1023.9, 1e-6, -3e-8, 2.0, 2.0**-14, 0.0])
def test_stochastic_rounding_picks_a_neighbour_and_keeps_the_mean(dtype, value):
    x = np.full((1, 300, 300), value, np.float32)
    results = np.concatenate([StochasticRound(salt, dtype).run(x, np.uint32([[5, 6]])) for salt in range(4)])
    neighbours = np.unique(results)
    assert_same_bits(round_to(neighbours, dtype), neighbours)
    if round_to(x, dtype).flat[0] == x.flat[0]:
        assert neighbours.tolist() == [x.flat[0]]
        return
    low, high = neighbours
    assert low < x.flat[0] < high and np.nextafter(low.astype(dtype), high.astype(dtype)) == high
    assert abs(results.mean(dtype=np.float64) - x.flat[0]) < 0.01 * (high - low)


def test_two_stochastic_roundings_are_independent():
    x = np.full((1, 500, 500), 1 + 2.0**-11, np.float32)
    first, second = (StochasticRound(salt).run(x, np.uint32([[5, 6]]))[0] > 1 for salt in (0, 1))
    pairs = [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]
    assert all(abs((a == b).mean() - 0.5) < 0.06 for a, b in pairs)


@pytest.mark.parametrize("dtype", [np.float32, *HALVES], ids=str)
def test_dropout_in_a_chain_drops_what_its_mask_says(dtype, rng):
    x, seeds = rng.normal(size=(3, 150, 130)).astype(dtype), rng.integers(0, 2**32, (3, 2), np.uint32)
    y, mask = run(lambda x, seed: dropout(x, seed, 0.25), [x, seeds])
    assert_same_bits(y, (x.astype(np.float32) * mask * np.float32(1 / 0.75)).astype(dtype))
    corners = mask[:, 1:, 1:] & mask[:, 1:, :-1] & mask[:, :-1, 1:] & mask[:, :-1, :-1]
    assert abs(mask.mean() - 0.75) < 0.01 and abs(corners.mean() - 0.75**4) < 0.015
    assert abs((mask[0] & mask[1]).mean() - 0.75**2) < 0.015
