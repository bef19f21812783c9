"""Horovod's collectives for PyTorch tensors on the host, over poprep's own transport."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, Any

from horovod import _poprep_job as _job
from horovod._poprep_job import init as init
from horovod._poprep_job import is_initialized as is_initialized
from horovod._poprep_job import local_rank as local_rank
from horovod._poprep_job import local_size as local_size
from horovod._poprep_job import rank as rank
from horovod._poprep_job import shutdown as shutdown
from horovod._poprep_job import size as size

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


class ReduceOp(Enum):
    """How `allreduce` combines the ranks' tensors."""

    Average = "mean"
    Sum = "add"
    Min = "min"
    Max = "max"
    Product = "mul"


Average, Sum, Min, Max, Product = ReduceOp


class Compression:
    """What `allreduce` does to floating-point tensors on their way: nothing, or round them to float16."""

    none = "none"
    fp16 = "fp16"


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: str = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Return the ranks' average, or what `op` asks for. An average of integers is rounded towards zero."""
    return _reduce("hvd.allreduce()", [tensor], average, name, compression, op, prescale_factor, postscale_factor)[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: str = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Return the `allreduce` of each tensor."""
    call = "hvd.grouped_allreduce()"
    return _reduce(call, tensors, average, name, compression, op, prescale_factor, postscale_factor)


def allreduce_(tensor: Tensor, average: bool | None = None, name: str | None = None, *args: Any, **more: Any) -> Tensor:
    """Overwrite `tensor` with its `allreduce`, and return it. There is no `compression` argument."""
    tensor.detach().copy_(allreduce(tensor.detach(), average, name, Compression.none, *args, **more))
    return tensor


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """Join the ranks' tensors along the first dimension, which may differ between them. A scalar counts as one row."""
    import torch

    call = "hvd.allgather()"
    rows = torch.atleast_1d(_checked(call, tensor))
    job = _job.meet(call, {"name": str(name), "a row of the tensor": f"{rows.dtype}{list(rows.shape[1:])}"})
    parts = [_tensor(part) for part in _job.gather(job, _array(rows))]
    lengths = [len(part) for part in parts]
    return _with_gradient(rows, torch.cat(parts), lambda gradient: allreduce(gradient).split(lengths)[rank()])


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """Return a copy of `root_rank`'s tensor."""
    call = "hvd.broadcast()"
    job = _job.meet(call, {"name": str(name), **_types(call, {"the tensor": tensor})}, root_rank)
    result = _tensor(_job.broadcast(job, _array(tensor), root_rank))
    return _with_gradient(tensor, result, lambda gradient: allreduce(gradient) * (rank() == root_rank))


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """Overwrite `tensor` with `root_rank`'s, and return it."""
    tensor.detach().copy_(broadcast(tensor.detach(), root_rank, name))
    return tensor


def broadcast_parameters(params: Mapping[str, Tensor] | Iterable[Any], root_rank: int) -> None:
    """Overwrite the tensors of a `state_dict()`, `named_parameters()` or `parameters()` with `root_rank`'s."""
    call = "hvd.broadcast_parameters()"
    entries = sorted(params.items()) if isinstance(params, Mapping) else params
    pairs = [entry if isinstance(entry, tuple) else ("", entry) for entry in entries]
    tensors = {f"tensor {index} {name}".strip(): tensor for index, (name, tensor) in enumerate(pairs)}
    job = _job.meet(call, _types(call, tensors), root_rank)
    for tensor in tensors.values():
        tensor.detach().copy_(_tensor(_job.broadcast(job, _array(tensor), root_rank)))


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """Return `root_rank`'s object, which must be picklable."""
    return _objects("hvd.broadcast_object()", obj if rank() == root_rank else None, name, root_rank)[root_rank]


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Return every rank's object, which must be picklable."""
    return _objects("hvd.allgather_object()", obj, name)


def broadcast_optimizer_state(optimizer: Any, root_rank: int) -> None:
    """Give every rank's optimizer the state and the settings of `root_rank`'s."""
    state = broadcast_object(optimizer.state_dict(), root_rank, "the optimizer's state")
    if rank() != root_rank:
        optimizer.load_state_dict(state)


def barrier() -> None:
    """Return once every rank has called this."""
    _job.meet("hvd.barrier()")


def __getattr__(name: str) -> Any:
    raise AttributeError(
        f"poprep's horovod.torch has no {name!r}. It has only blocking collectives over all ranks, since PopTorch "
        "sums gradients itself. For the rest, install Horovod, which then takes its place."
    )


def _reduce(
    call: str,
    tensors: Sequence[Tensor],
    average: bool | None,
    name: str | None,
    compression: str,
    op: ReduceOp | None,
    prescale: float,
    postscale: float,
) -> list[Tensor]:
    from poprep_collectives import Operator

    if op is None:
        op = Average if average or average is None else Sum
    elif average is not None or not isinstance(op, ReduceOp):
        raise ValueError(f"{call} got op={op!r} and average={average!r}. Pass only one, such as op=hvd.Sum.")
    settings = f"{op.name}, scaled by {float(prescale)} and {float(postscale)}, with compression {compression}"
    types = _types(call, {f"tensor {index}": tensor for index, tensor in enumerate(tensors)})
    job = _job.meet(call, {"name": str(name), "the operation": settings, **types})

    def reduced(tensor: Tensor) -> Tensor:
        sent = tensor.half() if compression == Compression.fp16 and tensor.is_floating_point() else tensor
        total = _job.reduce(job, _array(sent if prescale == 1 else sent * prescale), Operator(op.value))
        return (_tensor(total) if postscale == 1 else _tensor(total) * postscale).to(tensor.dtype)

    def backward(gradient: Tensor) -> Tensor:
        if op not in (Average, Sum):
            raise NotImplementedError(f"{call} has no gradient with op=hvd.{op.name}. Detach the tensor first.")
        return allreduce(gradient, None, name, compression, op, prescale, postscale)

    return [_with_gradient(tensor, reduced(tensor.detach()), backward) for tensor in tensors]


def _objects(call: str, obj: Any, name: str | None, root: int | None = None) -> list[Any]:
    import cloudpickle
    import numpy as np

    data = np.frombuffer(cloudpickle.dumps(obj), np.uint8)
    return [pickle.loads(part.tobytes()) for part in _job.gather(_job.meet(call, {"name": str(name)}, root), data)]


def _checked(call: str, tensor: Any, subject: str = "the tensor") -> Tensor:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"In {call}, {subject} has type {type(tensor).__name__}. Wrap it in torch.tensor().")
    return tensor


def _types(call: str, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: f"{_checked(call, x, name).dtype}{list(x.shape)}" for name, x in tensors.items()}


def _array(tensor: Tensor) -> np.ndarray:
    from ipusim.arrays import array_of

    return array_of(tensor)


def _tensor(array: np.ndarray) -> Tensor:
    from poprep.files.dtypes import as_tensor

    return as_tensor(array)


def _with_gradient(operand: Tensor, result: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
    return _collective_function().apply(operand, lambda: result, backward) if operand.requires_grad else result


@cache
def _collective_function() -> Any:
    import torch

    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, operand: Tensor, result: Callable[[], Tensor], backward: Any) -> Tensor:
            context.rule = backward
            return result()

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
            return context.rule(gradient), None, None

    return Collective
