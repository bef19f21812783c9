"""Short digests that are equal in every process and release."""

from __future__ import annotations

import hashlib

import numpy as np


def digest(*parts: str | bytes | memoryview) -> str:
    """Return 64 bits of the parts' SHA-256, in hexadecimal."""
    state = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()[:16]


def array_digest(array: np.ndarray) -> str:
    """Return a digest of an array's dtype, shape and values."""
    return digest(f"{array.dtype.name}{array.shape}", np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
