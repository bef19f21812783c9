"""Contexts that name ops or give Poplar hints about them. None changes a value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import Self

from poptorch._library import pop_name_scope, push_name_scope
from poptorch._options.store import count, require
from poptorch._recording.recorder import active
from poptorch.enums import MultiConvPlanType


class NameScope:
    """A context that adds `name` to the names of its ops, in reports, errors and `getTensorNames`."""

    def __init__(self, name: str) -> None:
        require(isinstance(name, str), f"A NameScope's name must be a string, not {name!r}.")
        self.name = name

    def __enter__(self) -> None:
        push_name_scope(self.name)

    def __exit__(self, type: Any, value: Any, traceback: Any, /) -> None:
        pop_name_scope()


class Attribute:
    """A context that gives its ops attributes for Poplar's outlining, each a dict of strings. It has no effect."""

    def __init__(self, **kwargs: dict[str, str]) -> None:
        self.attributes = kwargs

    def __enter__(self) -> None:
        pass

    def __exit__(self, type: Any, value: Any, traceback: Any, /) -> None:
        pass


class MultiConv:
    """A context whose convolutions a device would plan together. Its settings are checked, and have no effect."""

    def __enter__(self) -> None:
        if recorder := active.get():
            if recorder.convolutions is not None:
                raise recorder.error("Nested poptorch.MultiConv is not supported.")
            recorder.convolutions = 0

    def __exit__(self, type: Any, value: Any, traceback: Any, /) -> None:
        if recorder := active.get():
            convolutions, recorder.convolutions = recorder.convolutions, None
            if convolutions == 0 and type is None:
                raise recorder.error("Unexpected end_multi_conv: a poptorch.MultiConv must hold a convolution.")

    def availableMemoryProportions(self, value: float | Sequence[float]) -> Self:
        """Each convolution's budget of temporary memory."""
        if not all(isinstance(x, int | float) for x in _each(value)):
            raise ValueError(f"Invalid available memory proportions {value!r}. Give numbers.")
        return self

    def partialsTypes(self, value: torch.dtype | Sequence[torch.dtype]) -> Self:
        """The type of each convolution's partial sums."""
        if not all(x in (torch.float32, torch.float16) for x in _each(value)):
            raise ValueError(f"Invalid partials types {value!r}. Use torch.float or torch.half.")
        return self

    def enableConvDithering(self, value: bool | Sequence[bool]) -> Self:
        """Whether each convolution's layout is varied."""
        if not all(isinstance(x, bool) for x in _each(value)):
            raise ValueError(f"Invalid enable convolution dithering {value!r}. Give bools.")
        return self

    def planType(self, value: MultiConvPlanType | None) -> Self:
        """Whether the convolutions run side by side or one after another."""
        require(value is None or isinstance(value, MultiConvPlanType), f"Invalid plan type {value!r}.")
        return self

    def perConvReservedTiles(self, value: int) -> Self:
        """The tiles that are set aside for each convolution."""
        count(value, "perConvReservedTiles", 0)
        return self

    def cycleBackOff(self, value: float) -> Self:
        """The share of cycles that the planner may give up."""
        require(isinstance(value, int | float), f"cycleBackOff must be a number, not {value!r}.")
        return self


def _each(value: Any) -> Sequence[Any]:
    return () if value is None else value if isinstance(value, list | tuple) else [value]
