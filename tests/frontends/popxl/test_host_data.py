import copy
import sys
import types

import numpy as np
import pytest

import popxl
from popxl import dtypes, fp8_utils, random_seed, testing, utils


def test_every_dtype_converts_both_ways():
    assert len(testing.get_all_dtypes()) == 16
    for dtype in testing.get_all_dtypes():
        assert getattr(popxl, dtype.name) is dtype is copy.deepcopy(dtype)
        for form in (dtype, dtype.name, dtype.as_numpy(), np.zeros(1, dtype.as_numpy())):
            assert popxl.dtype.as_dtype(form) is dtype
    assert [popxl.dtype.as_dtype(t) for t in (bool, int, float, np.uint8)] == [
        popxl.bool,
        popxl.int64,
        popxl.float,
        popxl.uint8,
    ]
    assert (popxl.half, popxl.double) == (popxl.dtype.from_name("float16"), popxl.float64)
    assert repr(popxl.float8_143) == "popxl.dtypes.float8_143"
    assert popxl.float8_152.as_numpy() == dtypes.np_dtype_float8_152


def test_dtype_kinds():
    def names(kind):
        return [t.name for t in testing.get_all_dtypes() if getattr(t, kind)]

    assert names("is_complex") == ["complex64", "complex128"]
    assert names("is_floating_point") == ["float8_143", "float8_152", "float16", "float32", "float64"]
    assert testing.get_all_int_dtypes(include_signed=False) == [popxl.uint8, popxl.uint16, popxl.uint32, popxl.uint64]
    assert testing.get_all_int_dtypes(include_unsigned=False) == [popxl.int8, popxl.int16, popxl.int32, popxl.int64]
    assert not popxl.bool.is_signed and not popxl.bool.is_int


@pytest.mark.parametrize("value", [str, "float", np.dtype("U1"), None])
def test_unknown_dtypes_are_refused_with_the_choices(value):
    with pytest.raises(ValueError, match="The types are bool, int8"):
        popxl.dtype.as_dtype(value)


def test_torch_is_used_through_the_module_that_the_program_imported(monkeypatch):
    class Tensor:
        dtype = "torch.float64"

        def numpy(self, force):
            return np.array([1.0, 2.0])

    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor, float16="torch's half"))
    np.testing.assert_array_equal(utils.to_numpy(Tensor()), np.float32([1, 2]), strict=True)
    assert popxl.float16.as_torch() == "torch's half"
    with pytest.raises(TypeError, match="no type that matches"):
        popxl.float8_143.as_torch()


def test_to_numpy_narrows_orders_and_copies():
    wide = np.arange(6.0).reshape(2, 3).T
    assert utils.to_numpy(wide).dtype == np.float32 and utils.to_numpy(wide).flags.c_contiguous
    assert utils.to_numpy(wide, downcast=False).dtype == np.float64
    assert utils.to_numpy(np.array([1], ">i8")).dtype == np.int32
    assert utils.to_numpy(3, popxl.float16).dtype == np.float16
    narrow = np.zeros(2, np.float32)
    assert utils.to_numpy(narrow, copy=False) is narrow and not np.shares_memory(utils.to_numpy(narrow), narrow)
    with pytest.raises(ValueError, match="Expected numbers"):
        utils.to_numpy(["a"])


@pytest.mark.parametrize(
    ("value", "dtype", "scale", "nan", "byte"),
    [
        (0.75, popxl.float8_143, 0, True, 0x3C),
        (1.5, popxl.float8_143, -1, True, 0x3C),
        (0.25, popxl.float8_152, 0, True, 0x38),
        (250, popxl.float8_143, 0, True, 0x80),
        (250, popxl.float8_143, 0, False, 0x7F),
    ],
)
def test_float8_bytes(value, dtype, scale, nan, byte):
    assert fp8_utils.host_pow2scale_cast_to_fp8(value, dtype, scale, nan).tobytes() == bytes([byte])
    assert utils.to_numpy(value, dtype, log2_scale=scale, nan_on_overflow=nan).tobytes() == bytes([byte])


def test_the_best_float8_scale_loses_nothing_that_it_need_not():
    x = np.float32([3, -5, 14]) * 2**20
    error, scale = fp8_utils.host_fp8_mse_scale(x, popxl.float8_143)
    narrow = fp8_utils.host_pow2scale_cast_to_fp8(x, popxl.float8_143, scale)
    assert (error, fp8_utils.host_fp8_mse_scale([17.0], popxl.float8_143)[0]) == (0, 1)
    assert fp8_utils.min_scaling_bias < scale == fp8_utils.host_fp8_mse_scale_pb(x, popxl.float8_143) < -15
    np.testing.assert_array_equal(fp8_utils.host_pow2scale_cast_from_fp8(narrow, popxl.float32, -scale), x, strict=True)


def test_float8_casts_refuse_other_types_and_scales():
    with pytest.raises(RuntimeError, match="float8_143 or"):
        fp8_utils.host_pow2scale_cast_to_fp8([1.0], popxl.float16)
    with pytest.raises(RuntimeError, match="from float8"):
        fp8_utils.host_pow2scale_cast_from_fp8(np.ones(1), popxl.float16)
    with pytest.raises(ValueError, match="but got 32"):
        fp8_utils.host_pow2scale_cast_to_fp8([1.0], popxl.float8_143, fp8_utils.max_scaling_bias + 1)


def test_seeds_are_numpys_draws_split_into_words():
    seeds = popxl.create_seeds(40, offset=2, batches_per_step=2, replicas=3)
    drawn = np.random.default_rng(42).integers(0, random_seed.MAX_UINT64, 6, np.uint64, endpoint=True)
    assert (seeds.shape, seeds.dtype) == ((2, 3, 2), np.uint32)
    assert [random_seed.two_uint32_to_uint64(*pair) for pair in seeds.reshape(6, 2)] == drawn.tolist()
    assert random_seed.uint64_to_two_uint32(2**33 + 5) == (2, 5)


def test_table():
    assert utils.table_to_string([["op", "n"], ["matmul", 12]]) == "op     | n \n-----------\nmatmul | 12"
