"""Matrix products and convolutions of float8 operands."""

from __future__ import annotations

from collections.abc import Callable

from ipusim.ops.float8 import Log2Scale, ScaledCast
from ipusim.types import FLOAT8S, FLOAT16, FLOAT32, check
from ipusim.value import Value


def scaled_product(product: Callable[[Value, Value], Value], a: Value, b: Value, log2_scale: Value | None) -> Value:
    """`product(a, b)`. float8 operands need `log2_scale`: their result is multiplied by that power of 2, as float16."""
    if log2_scale is None:
        narrow = a.dtype in FLOAT8S or b.dtype in FLOAT8S
        check(not narrow, f"A product of {a.type} and {b.type} needs a log2 scale. Add an int32 scalar as last input.")
        return product(a, b)
    check(
        a.dtype in FLOAT8S and b.dtype in FLOAT8S,
        f"A log2 scale is only for two float8 operands, but they are {a.type} and {b.type}. Leave it out.",
    )
    return ScaledCast(FLOAT16)(product(a.astype(FLOAT32), b.astype(FLOAT32)), Log2Scale()(log2_scale))
