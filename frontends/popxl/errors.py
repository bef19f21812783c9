"""PopXL's own exceptions."""


class UndefinedValue(Exception):
    """A property, such as a tensor's IPU, that nothing in the graph has decided yet."""
