"""Python and NumPy values as JSON. What JSON lacks becomes an object whose only key starts with "$"."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.files.dtypes import dtype_name, named_dtype


class Encoder:
    """Arrays are set aside in `arrays`, by the paths of datasets in `group`."""

    def __init__(self, group: str) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._group = group

    def encode(self, value: Any) -> Any:
        """Return `value` as what `json.dumps` takes."""
        if type(value) in (type(None), bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple):
            return {"$tuple": [self.encode(item) for item in value]}
        if isinstance(value, Mapping):
            if all(type(key) is str and not key.startswith("$") for key in value):
                return {key: self.encode(item) for key, item in value.items()}
            return {"$dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if isinstance(value, np.generic):
            array = np.asarray(value)
            return {"$scalar": [dtype_name(array.dtype), array.tobytes().hex()]}
        if isinstance(value, np.ndarray):
            dtype_name(value.dtype)  # Refuses it now, before anything is written.
            path = f"{self._group}/{len(self.arrays)}"
            self.arrays[path] = value
            return {"$array": path}
        if isinstance(value, bytes):
            return {"$bytes": value.hex()}
        return self.encode_other(value)

    def encode_other(self, value: Any) -> Any:
        """Encode a value of a type that `encode` does not know. Subclasses add theirs here."""
        raise popart_exception(
            f"Cannot store a value of type {type(value).__name__}: {value!r:.80}. Use None, booleans, numbers, text, "
            "bytes, NumPy arrays and scalars, and lists, tuples and dicts of those."
        )


class Decoder:
    """Undoes `Encoder`. `read` returns the array at a dataset's path, and `tags` can be given more keys."""

    def __init__(self, read: Callable[[str], np.ndarray]) -> None:
        self.tags: dict[str, Callable[[Any], Any]] = {
            "$float": float,
            "$tuple": lambda items: tuple(map(self.decode, items)),
            "$dict": lambda pairs: dict(map(self.decode, pairs)),
            "$scalar": lambda pair: np.frombuffer(bytes.fromhex(pair[1]), named_dtype(pair[0]))[0],
            "$array": read,
            "$bytes": bytes.fromhex,
        }

    def decode(self, value: Any) -> Any:
        """Return the value that parsed JSON stands for."""
        if type(value) is list:
            return [self.decode(item) for item in value]
        if type(value) is not dict:
            return value
        if (tag := next(iter(value), "")).startswith("$"):
            return self.tags[tag](value[tag])
        return {key: self.decode(item) for key, item in value.items()}
