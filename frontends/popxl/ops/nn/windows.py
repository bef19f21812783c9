"""The window arguments that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

from ipusim.ops.windows import Sliding

PadType = Literal["not_set", "same_upper", "same_lower", "valid"]
Ints = Sequence[int] | None


def sliding(stride: Ints, padding: Ints, dilation: Ints, pad_type: PadType) -> Sliding:
    """Translate PopXL's window arguments into the simulator's."""
    if pad_type not in get_args(PadType):
        raise ValueError(f"Unknown padding type {pad_type!r}. Use one of {', '.join(get_args(PadType))}.")
    auto_pad = "NOTSET" if pad_type == "not_set" else pad_type.upper()
    return Sliding(
        listed(stride, default=1), listed(dilation, default=1), listed(padding, default=0), auto_pad, keeps_last=True
    )


def listed(values: Ints, default: int) -> tuple[int, ...]:
    """Return () if all values are the default. The signatures' defaults have two axes, but apply to any rank."""
    return () if values is None or all(value == default for value in values) else tuple(values)
