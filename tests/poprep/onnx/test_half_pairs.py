import numpy as np
import onnx
import pytest

from poprep.onnx.tensors import as_popart_saves, to_array


@pytest.mark.parametrize("shape", [(), (2,), (3, 5), (2, 4)])
def test_saved_halves_suit_onnx_and_popart_readers_and_popart_files_load(shape, rng):
    array = rng.standard_normal(shape).astype(np.float16)
    tensor = as_popart_saves(array, "w")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), array)
    np.testing.assert_array_equal(np.array(tensor.int32_data, np.int32).view(np.float16)[: array.size], array.ravel())
    tensor.ClearField("raw_data")
    np.testing.assert_array_equal(to_array(tensor), array, strict=True)
