"""Streaming memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from ipusim import state
from ipusim.types import TensorType
from poprep_collectives.shards import shard_length
from popxl import dtypes
from popxl.context import gir
from popxl.tensor.spec import tensor_type

if TYPE_CHECKING:
    from popxl.tensor import Tensor


class RemoteBuffer:
    """`entries` slots of one shape and dtype. Each replica has slots of its own."""

    def __init__(self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int) -> None:
        self._ir = gir()
        self._id = len(self._ir._core.buffers) + 1
        self._shard_over: int | None = None
        buffer = state.RemoteBuffer(self._id, tensor_type(tensor_shape, tensor_dtype), _checked_entries(entries))
        self._ir._core.buffers[self._id] = buffer

    @property
    def remote_buffer_id(self) -> int:
        """A number that no other buffer of the Ir has."""
        return self._id

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        """The shape of each slot."""
        return self._type.shape

    @tensor_shape.setter
    def tensor_shape(self, _: object) -> None:
        raise AttributeError("can't set attribute 'tensor_shape'")

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        """The element type of each slot."""
        return dtypes.dtype.as_dtype(self._type.dtype)

    @tensor_dtype.setter
    def tensor_dtype(self, _: object) -> None:
        raise AttributeError("can't set attribute 'tensor_dtype'")

    @property
    def entries(self) -> int:
        """The number of slots. It can be changed until the session is made."""
        return self._core.entries

    @entries.setter
    def entries(self, entries: int) -> None:
        self._update(self._type, entries)

    @property
    def meta_shape(self) -> tuple[int, ...]:
        """The whole shape of the tensors whose shards the slots hold, or else empty."""
        return self._type.meta_shape

    @meta_shape.setter
    def meta_shape(self, shape: Iterable[int]) -> None:
        self._update(tensor_type(self.tensor_shape, self.tensor_dtype, shape), self.entries)

    def set_remote_buffer_info(self, tensor_dtype: dtypes.dtype, tensor_shape: Iterable[int], entries: int) -> None:
        """Change the dtype, shape and number of the slots."""
        self._update(tensor_type(tensor_shape, tensor_dtype, self.meta_shape), entries)

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        """Refuse `t` unless it, or one of `num_shards` shards of it, fits a slot."""
        shape = t.shape if num_shards == 1 else (shard_length(math.prod(t.shape), num_shards),)
        if (shape, t.dtype) != (self.tensor_shape, self.tensor_dtype):
            raise ValueError(
                f"Tensor {t.id} does not match buffer. It gives {t.dtype.name}{list(shape)}, but {self!r} holds "
                f"{self._type}. Reshape or cast the tensor, or give it a buffer of its own."
            )

    @property
    def _core(self) -> state.RemoteBuffer:
        return self._ir._core.buffers[self._id]

    @property
    def _type(self) -> TensorType:
        return self._core.type

    def _update(self, type: TensorType, entries: int) -> None:
        self._ir._core.buffers[self._id] = replace(self._core, type=type, entries=_checked_entries(entries))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteBuffer) and (self._ir, self._id) == (other._ir, other._id)

    def __hash__(self) -> int:
        return hash((self._ir, self._id))

    def __repr__(self) -> str:
        return f"RemoteBuffer[id={self._id}]"


def remote_buffer(tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1) -> RemoteBuffer:
    """Add `entries` slots of streaming memory to each replica, for `ops.remote_load` and `ops.remote_store`."""
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)


def _checked_entries(entries: int) -> int:
    if operator.index(entries) < 1:
        raise ValueError(f"Entries must be a non-zero, positive integer, but got {entries}.")
    return operator.index(entries)
