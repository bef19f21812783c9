"""All-reduce over the IPUs of one replica, for tensor parallelism within it."""

from __future__ import annotations

from collections.abc import Iterable

from ipusim.ops.across_ipus import IpuAllReduce
from popxl.building import adding_ops
from popxl.checks import check_in_graph
from popxl.context import gcg
from popxl.locating import place_of
from popxl.ops.collectives.collectives import CollectiveOps, to_collective_op
from popxl.tensor import Tensor


def all_reduce(ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add") -> list[Tensor]:
    """Return the reduction of `ts` once on each of `ipus`, which are by default the IPUs of `ts`."""
    return _all_reduce(ts, ipus, op, forward=True, backward=True)


def all_reduce_identical_inputs(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Pass on inputs that are already equal, and all-reduce their gradients."""
    return _all_reduce(ts, ipus, op, forward=False, backward=True)


def all_reduce_identical_grad_inputs(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """All-reduce, and pass on gradients that are already equal."""
    return _all_reduce(ts, ipus, op, forward=True, backward=False)


def _all_reduce(
    ts: Iterable[Tensor], ipus: Iterable[int] | None, op: CollectiveOps, forward: bool, backward: bool
) -> list[Tensor]:
    tensors = list(ts)
    check_in_graph(gcg(), *tensors)
    where = tuple(map(_ipu, tensors) if ipus is None else map(int, ipus))
    if len(where) != len(tensors):
        raise ValueError(f"Expected one IPU for each of {len(tensors)} tensors, but `ipus` is {list(where)}.")
    if len({(t.shape, t.dtype) for t in tensors}) != 1:
        raise ValueError(f"Expected one or more tensors of one shape and dtype, but got {tensors}.")
    with adding_ops():
        outputs = IpuAllReduce(where, to_collective_op(op)._core, forward, backward).apply(*(t._core for t in tensors))
    return [Tensor(y) for y in outputs]  # type: ignore[arg-type]


def _ipu(t: Tensor) -> int:
    if (place := place_of(t._core)) is None:
        raise ValueError(f"Could not infer the IPU of {t!r}, as no op has placed it. Pass `ipus`.")
    return place.ipu
