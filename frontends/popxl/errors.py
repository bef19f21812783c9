"""PopXL's own exceptions."""

from ipusim.errors import popart_exception


class UndefinedValue(Exception):
    """A property, such as a tensor's IPU, that nothing in the graph has decided yet."""


class OpError(popart_exception, ValueError):
    """An op cannot take its arguments. Programs written for upstream catch this as either of its two bases."""


class OpTypeError(OpError, TypeError):
    """An op cannot take the dtypes of its tensors."""
