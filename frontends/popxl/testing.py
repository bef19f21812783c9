"""Lists of types, for parametrised tests."""

from __future__ import annotations

from popxl import dtypes


def get_all_dtypes() -> list[dtypes.dtype]:
    """Every type that PopXL has on an IPU. That leaves out `bfloat16`, which is poprep's own."""
    return [t for t in dtypes._BY_NAME.values() if t is not dtypes.bfloat16]


def get_all_int_dtypes(include_signed: bool = True, include_unsigned: bool = True) -> list[dtypes.dtype]:
    """Return the signed integer types, the unsigned ones, or both."""
    return [t for t in get_all_dtypes() if t.is_int and (include_signed if t.is_signed else include_unsigned)]
