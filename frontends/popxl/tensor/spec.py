"""A tensor's type, without a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ipusim.types import TensorType
from popxl import dtypes


class TensorSpec(Mapping[str, Any]):
    """Stands for a tensor in `Ir.create_graph`. As a mapping, it unpacks into `graph_input(**spec)`."""

    def __init__(self, shape: Iterable[int], dtype: dtypes.dtype, meta_shape: Iterable[int] = ()) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.meta_shape = () if meta_shape is None else tuple(meta_shape)

    @classmethod
    def _of(cls, type: TensorType) -> TensorSpec:
        return cls(type.shape, dtypes.dtype.as_dtype(type.dtype), type.meta_shape)

    def to_dict(self) -> dict[str, Any]:
        """Return the shape, dtype and meta_shape by name."""
        return {"shape": self.shape, "dtype": self.dtype, "meta_shape": self.meta_shape}

    def to_tuple(self) -> tuple[tuple[int, ...], dtypes.dtype, tuple[int, ...]]:
        """Return `(shape, dtype, meta_shape)`."""
        return self.shape, self.dtype, self.meta_shape

    def __getitem__(self, key: str, /) -> Any:
        return self.to_dict()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def __len__(self) -> int:
        return len(self.to_tuple())

    def __hash__(self) -> int:
        return hash(self.to_tuple())

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, meta_shape={self.meta_shape})"


def tensor_type(shape: Iterable[int], dtype: dtypes.dtype, meta_shape: Iterable[int] | None = None) -> TensorType:
    """The simulator's type for a shape and dtype that the user gave."""
    if not isinstance(shape, Iterable):
        raise TypeError(f"A shape is a sequence of lengths, such as ({shape},), but got {shape!r}.")
    return TensorType(shape, dtypes.dtype.as_dtype(dtype)._core, () if meta_shape is None else meta_shape)
