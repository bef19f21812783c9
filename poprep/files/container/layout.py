"""Where and how a container keeps its arrays: what its reader and its writer must agree on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

import numpy as np

from ipusim.types import Shape
from poprep.files.dtypes import EXTENDED_FLOATS

Kind = Literal["checkpoint", "executable", "trace"]

VERSIONS: dict[Kind, int] = {"checkpoint": 2, "executable": 1, "trace": 1}
"""The format version that this release writes, and the newest that it reads."""
MANIFEST = "manifest"


def dataset_path(group: str, name: str) -> str:
    """Return where a tensor is stored. HDF5 gives "/", NUL, "." and "" meanings, so names are percent-encoded."""
    encoded = {"": "%", ".": "%2E"}.get(name) or quote(name, safe="", errors="surrogatepass")
    return f"{group}/{encoded}"


@dataclass(frozen=True)
class Stored:
    """One array of a file."""

    shape: Shape
    dtype: np.dtype
    crc32: int = 0
    offset: int = 0
    """This and `crc32` are known only in poprep's own files."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes."""
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def in_hdf5(shape: Shape, dtype: np.dtype) -> tuple[Shape, np.dtype]:
    """HDF5 lacks some types. Such floats are stored as unsigned integers, and the rest as bytes along a last axis."""
    if dtype in EXTENDED_FLOATS:
        return shape, np.dtype(f"u{dtype.itemsize}")
    if dtype.kind in "biufc":
        return shape, dtype
    return shape if dtype.itemsize == 1 else (*shape, dtype.itemsize), np.dtype(np.uint8)


def bytes_of(array: np.ndarray) -> np.ndarray:
    """Return a contiguous array's memory as flat bytes."""
    return array.reshape(-1).view(np.uint8)
