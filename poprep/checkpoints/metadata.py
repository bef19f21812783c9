"""A checkpoint's metadata: the user's own values, as JSON and arrays."""

from __future__ import annotations

import base64
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.files.dtypes import as_array, dtype_name, named_dtype
from poprep.files.values import Decoder, Encoder

_DICTS: dict[str, type] = {"Counter": Counter, "OrderedDict": OrderedDict}


class EncodedMetadata:
    """Metadata as `json`, and `arrays` by the paths of their datasets. Bad values raise `popart_exception`."""

    def __init__(self, metadata: Any) -> None:
        encoder = MetadataEncoder("metadata")
        try:
            self.json, self.arrays = encoder.encode(metadata), encoder.arrays
        except RecursionError:
            raise popart_exception("The metadata contains itself, or is nested too deeply. Flatten it.") from None


def inline(metadata: Any) -> dict[str, Any]:
    """Return metadata as JSON alone, with its arrays in base 64."""
    encoded = EncodedMetadata(metadata)
    return {"metadata": encoded.json, "arrays": inline_arrays(encoded.arrays)}


def from_inline(encoded: dict[str, Any]) -> Any:
    """Undo `inline`."""
    return MetadataDecoder(lambda dataset: read_inline(encoded["arrays"][dataset])).decode(encoded["metadata"])


def inline_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, list[Any]]:
    """Return each array as JSON."""
    return {path: [dtype_name(x.dtype), x.shape, base64.b64encode(x.tobytes()).decode()] for path, x in arrays.items()}


def read_inline(encoded: list[Any]) -> np.ndarray:
    """Return a new array, given one value of `inline_arrays`."""
    dtype, shape, data = encoded
    return np.frombuffer(base64.b64decode(data), named_dtype(dtype)).reshape(shape).copy()


class MetadataDecoder(Decoder):
    """Undoes `MetadataEncoder`. `read` returns the array at a dataset's path."""

    def __init__(self, read: Callable[[str], np.ndarray]) -> None:
        super().__init__(read)
        self.tags["$path"] = Path

    def decode(self, value: Any) -> Any:
        """Return the value that parsed JSON stands for."""
        result = super().decode(value)
        return _DICTS[value["type"]](result) if type(value) is dict and value.keys() == {"$dict", "type"} else result


class MetadataEncoder(Encoder):
    """Also takes paths, tensors, and subclasses of the plain types."""

    def encode(self, value: Any) -> Any:
        """Return `value` as what `json.dumps` takes."""
        if type(value) in _DICTS.values():  # Earlier releases ignore the second key, and read a plain dict.
            return {"$dict": [self.encode(list(pair)) for pair in value.items()], "type": type(value).__name__}
        return super().encode(as_array(value, "an array in the metadata") if isinstance(value, np.ndarray) else value)

    def encode_other(self, value: Any) -> Any:
        """Encode what `Encoder` does not know."""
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
