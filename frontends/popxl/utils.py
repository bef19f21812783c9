"""Host data."""

from __future__ import annotations

from typing import Any

import numpy as np

from popxl import dtypes

downcast_np_dtypes = {np.dtype(f"{kind}64"): np.dtype(f"{kind}32") for kind in ("int", "uint", "float")}


def to_numpy(x: Any, dtype: dtypes.dtype | None = None, downcast: bool = True, copy: bool = True) -> np.ndarray:
    array = np.asarray(x)
    narrow = downcast_np_dtypes.get(array.dtype, array.dtype) if downcast else array.dtype
    return array.astype(dtype.as_numpy() if dtype else narrow, order="C", copy=copy)
