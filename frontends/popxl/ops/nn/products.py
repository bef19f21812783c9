"""Matrix products, and what convolutions have in common with them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from ipusim.notes import Notes
from ipusim.ops import matmul as core
from ipusim.ops.convolution import Conv, ConvTranspose
from ipusim.ops.elementwise import widened
from ipusim.ops.scaled_products import scaled_product
from ipusim.site import user_source
from ipusim.value import Value
from popxl import dtypes
from popxl.building import apply, operands
from popxl.context import gir
from popxl.tensor import Tensor

Product = Callable[[Value, Value], Value]

_PARTIALS: dict[Any, str] = {"half": "half", "float": "float", dtypes.float16: "half", dtypes.float32: "float"}


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """Multiply as `np.matmul` does. Sums are taken in float32 whatever `partials_type` says, and rounded once."""
    lhs, rhs = operands(lhs, rhs)
    partials = partials_name(partials_type or gir()._options.partialsTypeMatMuls or "float")

    def product(a: Value, b: Value) -> Value:
        if output_type in (None, lhs.dtype):
            return core.matmul(a, b)
        return core.matmul(widened(a), widened(b)).astype(dtypes.dtype.as_dtype(output_type)._core)

    result = multiply(product, lhs=lhs, rhs=rhs)
    return with_hints(result, available_memory_proportion=available_memory_proportion, partials_type=partials)


def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    """The float16 product of two float8 tensors, times `2**log2_scale`, an int32 scalar in [-32, 32)."""
    result = multiply_float8(core.matmul, log2_scale, lhs=lhs, rhs=rhs)
    return with_hints(result, available_memory_proportion=available_memory_proportion, partials_type="half")


def multiply(product: Product, **factors: Tensor) -> Tensor:
    """Add the product of two tensors that are not float8."""
    for name, factor in factors.items():
        if isinstance(factor, Tensor) and factor.dtype._is_float8:
            raise TypeError(f"{name} has type {factor.dtype}, which needs a scale. Use the pow2scaled form of this op.")
    result = apply(lambda a, b: product(a, b.astype(a.dtype)), name=None, **factors)
    first, second = factors.values()
    if first.dtype != second.dtype:  # Upstream builds such a product, and fails only when it compiles it.
        refusal = f"Incompatible types at {user_source()}: {first!r} and {second!r}. Cast the inputs to one type."
        result.ir._refusal = result.ir._refusal or refusal
    return result


def multiply_float8(product: Product, log2_scale: Tensor, **factors: Tensor) -> Tensor:
    """Add the product of two float8 tensors, times `2**log2_scale`."""
    for name, factor in factors.items():
        if not factor.dtype._is_float8:
            raise TypeError(
                f"{name} must be of type popxl.float8_143 or popxl.float8_152, but it is {factor.dtype}. "
                "Cast it with pow2scale_cast_to_fp8, or use the unscaled form of this op."
            )
    if log2_scale.rank:
        raise ValueError(f"log2_scale must be a scalar tensor, but it has shape {log2_scale.shape}.")
    if log2_scale.dtype != dtypes.int32:
        raise TypeError(f"log2_scale must be of type popxl.int32, but it is {log2_scale.dtype}.")
    return apply(partial(scaled_product, product), name=None, **factors, log2_scale=log2_scale)


def partials_name(partials_type: dtypes.dtype | str) -> str:
    """Return "half" or "float", Poplar's name for this type of partial sums."""
    key = partials_type.lower() if isinstance(partials_type, str) else partials_type
    if key not in _PARTIALS:
        raise ValueError(f"Bad partials type {partials_type!r}. Use 'half', 'float', popxl.float16 or popxl.float32.")
    return _PARTIALS[key]


def with_hints(result: Tensor, **hints: Any) -> Tensor:
    """Note Poplar's tuning options on the product behind `result`. They change no value."""
    node = result._core.producer
    while node and not isinstance(node.op, core.MatMul | Conv | ConvTranspose):
        node = node.inputs[0].producer
    if node:
        node.notes.update(cast(Notes, {name: hint for name, hint in hints.items() if hint is not None}))
    return result
