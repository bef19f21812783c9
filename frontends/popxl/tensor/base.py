"""Tensors: views of the simulator's, with the operators of PopXL."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from ipusim import graph as core
from ipusim import state
from popart import bindings as _ir
from popxl import dtypes
from popxl.errors import UndefinedValue
from popxl.locating import Place, place_of
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor.spec import TensorSpec
from popxl.tensorlocation import ReplicatedTensorSharding, TensorLocation, TensorStorage

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.ir import Ir


def _op(name: str) -> Callable[..., Tensor]:
    from popxl import ops  # The ops are written in terms of Tensor.

    return getattr(ops, name)


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any, /) -> Tensor:
        other = self._ensure_tensor(other)
        return _op(name)(other, self) if reflected else _op(name)(self, other)

    return method


class Tensor:
    """A value in a graph. Two Tensors are equal if they are the same tensor, whatever values they will hold."""

    _core: core.Tensor

    def __new__(cls, tensor: core.Tensor | None = None, /) -> Any:
        if not isinstance(tensor, core.Tensor):
            raise RuntimeError(
                "popxl.Tensor cannot be constructed directly. Use `popxl.variable`, `popxl.constant` or an op."
            )
        self = object.__new__(Variable if tensor.variable else Constant if tensor.is_constant else Tensor)
        self._core = tensor
        return self

    def __getnewargs__(self) -> tuple[core.Tensor]:
        return (self._core,)

    @property
    def id(self) -> str:
        """A name that no other tensor of the Ir has: `scope`, then `name`."""
        return self._core.id

    @property
    def scope(self) -> str:
        """The id of the tensor's graph, which is empty for the main graph."""
        return self._core.graph.name

    @property
    def name(self) -> str:
        """The `id` without the `scope`."""
        return self.id.removeprefix(f"{self.scope}/") if self.scope else self.id

    @property
    def ir(self) -> Ir:
        """The Ir that the tensor belongs to."""
        return cast(_ir.Ir, self._core.graph.ir).owner

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return dtypes._CORE_TO_POPXL[self._core.dtype]

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis, on one replica."""
        return self._core.shape

    @property
    def meta_shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor if this one is a shard of it, and otherwise empty."""
        return self._core.type.meta_shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nelms(self) -> int:
        """The number of elements, on one replica."""
        return math.prod(self.shape)

    @property
    def spec(self) -> TensorSpec:
        """The shape and dtype, which can stand for the tensor in `Ir.create_graph`."""
        return TensorSpec(self.shape, self.dtype, self.meta_shape)

    @property
    def ipu(self) -> int:
        """The IPU that holds the tensor. Raises `UndefinedValue` until an op produces or consumes it."""
        return self._place("IPU").ipu

    @property
    def tile_set(self) -> Literal["compute", "io"]:
        """The tiles that hold the tensor. Raises `UndefinedValue` until an op produces or consumes it."""
        return self._place("tile set").tile_set

    @property
    def location_info(self) -> TensorLocation:
        """Whether the tensor is in streaming memory, and whether it is sharded."""
        variable = self._core.variable
        return TensorLocation(
            TensorStorage.OffChip if variable and variable.remote else TensorStorage.OnChip,
            ReplicatedTensorSharding.On if self.meta_shape else ReplicatedTensorSharding.Off,
        )

    @property
    def in_sync_with_ipu(self) -> bool:
        """False for a variable that a run may have changed since it was last copied to the host."""
        return self.id not in self.ir._stale

    def strides(self, shape: Iterable[int] | None = None) -> tuple[int, ...]:
        """Row-major strides in bytes, of this tensor's shape by default."""
        lengths = self.shape if shape is None else tuple(shape)
        return tuple(math.prod(lengths[axis + 1 :]) * self._core.dtype.itemsize for axis in range(len(lengths)))

    @property
    def T(self) -> Tensor:
        """A copy with the axes reversed."""
        return self.transpose()

    @property
    def T_(self) -> Tensor:
        """A view with the axes reversed."""
        return self.transpose_()

    def transpose(self, permutation: Iterable[int] | None = None) -> Tensor:
        """Return a copy with the axes permuted, or by default reversed."""
        return _op("transpose")(self, permutation)

    def transpose_(self, permutation: Iterable[int] | None = None) -> Tensor:
        """Like `transpose`, but return a view."""
        return _op("transpose_")(self, permutation)

    def reshape(self, shape: Iterable[int]) -> Tensor:
        """Return a copy in `shape`, in which one length may be -1 and is then inferred."""
        return _op("reshape")(self, shape)

    def reshape_(self, shape: Iterable[int]) -> Tensor:
        """Like `reshape`, but return a view."""
        return _op("reshape_")(self, shape)

    def flatten(self) -> Tensor:
        """Return a copy with one axis."""
        return _op("flatten")(self)

    def flatten_(self) -> Tensor:
        """Like `flatten`, but return a view."""
        return _op("flatten_")(self)

    def detach(self) -> Tensor:
        """Return a copy that no gradient passes through."""
        return _op("detach")(self)

    def detach_(self) -> Tensor:
        """Like `detach`, but return a view."""
        return _op("detach_")(self)

    def copy_to_ipu(self, destination: int, source: int | None = None) -> Tensor:
        """Return a copy on another IPU of the same replica. See `ops.ipu_copy`."""
        return _op("ipu_copy")(self, destination, source)

    def diag(self) -> Tensor:
        """Return the diagonal of a matrix. Raises `ValueError` for any other rank."""
        if self.rank != 2:
            raise ValueError(f"Only a matrix has a diagonal, but {self!r} has {self.rank} axes.")
        step = self.shape[1] + 1
        return self.flatten()[: min(self.shape) * step : step]

    def __getitem__(self, key: Any, /) -> Tensor:
        from popxl.tensor.subscript import subscript

        return subscript(self, key)

    def __iadd__(self, other: Any, /) -> Tensor:
        """Add in place. The name keeps standing for this tensor, so a variable stays a variable."""
        _op("add_")(self, self._ensure_tensor(other))
        return self

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __mod__, __rmod__ = _operator("fmod"), _operator("fmod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", True)

    def __neg__(self) -> Tensor:
        return _op("negate")(self)

    def __invert__(self) -> Tensor:
        return _op("logical_not")(self)

    __array_ufunc__ = None  # Makes `array + tensor` reach `__radd__`.
    __iter__ = None  # Python would otherwise iterate with `__getitem__`, adding ops without end.
    __contains__ = None

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError(f"{self!r} is a scalar, so it has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # `if bias:` asks whether there is a tensor, whatever its length.

    def __eq__(self, other: object, /) -> bool:
        return isinstance(other, Tensor) and self._core is other._core

    def __hash__(self) -> int:
        return hash(self._core)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype} {self.shape}]"

    @classmethod
    def _from_pb_tensor(cls, tensor: _ir.Tensor) -> Tensor:
        return Tensor(tensor._core)

    @property
    def _pb_tensor(self) -> _ir.Tensor:
        return _ir.Tensor(self._core)

    @property
    def _graph(self) -> Graph:
        return self.ir._graph(self._core.graph)

    def _ensure_tensor(self, value: Any, dtype: dtypes.dtype | None = None) -> Tensor:
        """Turn a number or an array into a constant, of this tensor's dtype by default."""
        from popxl.building import as_tensor

        if isinstance(value, list) and not value:
            raise ValueError(f"Cannot combine an empty list with {self!r}. To add it to a list, use `append`.")
        return as_tensor(value, dtype or self.dtype)

    def _place(self, what: str) -> Place:
        if place := place_of(self._core):
            return place
        raise UndefinedValue(f"The {what} of '{self.id}' is undefined until an op produces or consumes it.")


class Constant(Tensor):
    """A value that is fixed when the graph is built."""

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        """Return a copy on IPU `dst`, made from IPU `src`."""
        return super().copy_to_ipu(dst, src)


class Variable(Tensor):
    """State that lasts from run to run, and that the host can read and write."""

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        """The groups of replicas. The members of a group are given the same value by the host."""
        return ReplicaGrouping(self._variable.grouping)

    @property
    def retrieval_mode(self) -> Literal["one_per_group", "all_replicas"]:
        """Whether the host reads back the value of each group's first member, or of every replica."""
        return "all_replicas" if self._variable.all_replicas else "one_per_group"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one group's value, before any sharding."""
        return self._variable.whole_shape

    @property
    def shape_on_replica(self) -> tuple[int, ...]:
        """The same as `shape`."""
        return self.shape

    @property
    def shape_on_host(self) -> tuple[int, ...]:
        """The shape of the host's array: `shape`, after an axis for the groups if there are several."""
        return self.ir._host_arrays[self.id].shape

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        """Return a copy on IPU `dst`, made from IPU `src`."""
        return super().copy_to_ipu(dst, src)

    @property
    def _memmap_arr(self) -> np.memmap | None:
        array = self.ir._host_arrays[self.id]
        return array if isinstance(array, np.memmap) else None

    @property
    def _variable(self) -> state.Variable:
        return cast(state.Variable, self._core.variable)


if TYPE_CHECKING:
    TensorByRef = Tensor
else:

    class TensorByRef(Tensor):
        """As the annotation of a graph function's parameter: writes to that input reach the caller."""
