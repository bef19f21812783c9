"""A checkpoint's metadata: the user's own values, as JSON and arrays."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.files.dtypes import as_array, dtype_name, named_dtype
from poprep.files.values import Decoder, Encoder


class EncodedMetadata:
    """Metadata as `json`, and `arrays` by the paths of their datasets. Bad values raise `popart_exception`."""

    def __init__(self, metadata: Any) -> None:
        encoder = _MetadataEncoder("metadata")
        try:
            self.json, self.arrays = encoder.encode(metadata), encoder.arrays
        except RecursionError:
            raise popart_exception("The metadata contains itself, or is nested too deeply. Flatten it.") from None


def decoded_metadata(encoded: Any, read: Callable[[str], np.ndarray]) -> Any:
    """Undo `EncodedMetadata`. `read` returns the array at a dataset's path."""
    decoder = Decoder(read)
    decoder.tags["$path"] = Path
    return decoder.decode(encoded)


def inline(metadata: Any) -> dict[str, Any]:
    """Return metadata as JSON alone, with its arrays in base 64."""
    encoded = EncodedMetadata(metadata)
    arrays = {
        dataset: [dtype_name(array.dtype), array.shape, base64.b64encode(array.tobytes()).decode()]
        for dataset, array in encoded.arrays.items()
    }
    return {"metadata": encoded.json, "arrays": arrays}


def from_inline(encoded: dict[str, Any]) -> Any:
    """Undo `inline`."""

    def read(dataset: str) -> np.ndarray:
        dtype, shape, data = encoded["arrays"][dataset]
        return np.frombuffer(base64.b64decode(data), named_dtype(dtype)).reshape(shape).copy()

    return decoded_metadata(encoded["metadata"], read)


class _MetadataEncoder(Encoder):
    def encode(self, value: Any) -> Any:
        return super().encode(as_array(value, "an array in the metadata") if isinstance(value, np.ndarray) else value)

    def encode_other(self, value: Any) -> Any:
        # As in `json.dumps`, an enum or another subclass of these types stands for its plain value.
        for kind, plain in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
            if isinstance(value, kind):
                return self.encode(plain(value))  # type: ignore[arg-type]
        if isinstance(value, os.PathLike):
            return {"$path": os.fsdecode(value)}
        if hasattr(value, "__array__"):
            return self.encode(as_array(value, "a value in the metadata"))
        raise popart_exception(
            f"Cannot store a value of type {type(value).__name__}: {value!r:.80}. Use None, booleans, numbers, text, "
            "bytes, paths, arrays and tensors, and lists, tuples and dicts of those."
        )
