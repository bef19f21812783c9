import numpy as np

from ipusim.formats import round_to, to_float8
from ipusim.types import FLOAT8_143, FLOAT16
from tests.running import assert_same_bits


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
