"""Between torch's tensors and the arrays of a device, which has no 64-bit types."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np
import torch

from ipusim.arrays import array_of
from ipusim.types import BFLOAT16, TensorType
from poprep.job.agreement import checksum
from poptorch._torch_internals import without_overrides
from poptorch.poptorch_core import Error

_NARROWER = {torch.int64: torch.int32, torch.float64: torch.float32}
_ON_DEVICE = {
    getattr(torch, name): np.dtype(name) for name in ("bool", "int8", "uint8", "int16", "int32", "float16", "float32")
} | {torch.bfloat16: BFLOAT16}
_ON_HOST = {dtype: torch_dtype for torch_dtype, dtype in _ON_DEVICE.items()}
_INT32 = torch.iinfo(torch.int32)


def narrow_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the torch type in which a device holds `dtype`."""
    return _NARROWER.get(dtype, dtype)


def is_supported(dtype: torch.dtype) -> bool:
    """Tell whether a device can hold this type, or a narrower form of it."""
    return narrow_dtype(dtype) in _ON_DEVICE


def device_dtype(dtype: torch.dtype) -> np.dtype:
    """Return the NumPy type in which a device holds `dtype`."""
    if not is_supported(dtype):
        names = ", ".join(str(known).removeprefix("torch.") for known in (*_ON_DEVICE, *_NARROWER))
        raise Error(f"A device has no type {dtype}. Use one of {names}.")
    return _ON_DEVICE[narrow_dtype(dtype)]


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    """Return torch's name for a device's type."""
    return _ON_HOST[dtype]


def type_of(tensor: torch.Tensor) -> TensorType:
    """Return the tensor's shape and type on a device."""
    return TensorType(tensor.shape, device_dtype(tensor.dtype))


def to_array(tensor: torch.Tensor, name: str) -> np.ndarray:
    """Return a contiguous array of the device's type. It shares the tensor's memory if it can."""
    dtype, tensor = device_dtype(tensor.dtype), tensor.detach()
    if tensor.dtype == torch.int64 and tensor.numel():
        low, high = (int(bound) for bound in tensor.aminmax())
        if low < _INT32.min or high > _INT32.max:
            raise Error(f"The values of {name} run from {low} to {high}, but a device's integers have only 32 bits.")
    return array_of(tensor.to(torch_dtype(dtype)).contiguous())


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Return a tensor that shares the array's memory, unless that is read-only."""
    array = array if array.flags.writeable else array.copy()
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def contents_checksum(tensor: torch.Tensor) -> int | None:
    """Return a checksum of a tensor's elements, or None if it has no plain ones. No watcher takes this for a use."""
    with without_overrides():
        is_plain = tensor.layout == torch.strided and tensor.is_cpu and not (tensor.is_nested or tensor.is_quantized)
        if not is_plain or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
        return checksum(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy())


def overlapping(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Return, for each tensor whose span of memory meets another's, the name of such another."""
    spans = sorted((x.data_ptr(), _end(x), name) for name, x in tensors.items() if x.numel() and x.is_cpu)
    found: dict[str, str] = {}
    for index, (_, end, name) in enumerate(spans):
        for _, _, other in itertools.takewhile(lambda span: span[0] < end, itertools.islice(spans, index + 1, None)):  # noqa: B023
            found |= {name: other, other: name}
    return found


def _end(x: torch.Tensor) -> int:
    return x.data_ptr() + (1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride()))) * x.element_size()


def within_int32(tensor: torch.Tensor) -> torch.Tensor:
    """Let the limits of int64, which models use to mean "no limit", become those of int32."""
    if tensor.dtype != torch.int64:
        return tensor
    limits = torch.iinfo(torch.int64)
    return tensor.masked_fill(tensor == limits.max, _INT32.max).masked_fill(tensor == limits.min, _INT32.min)
