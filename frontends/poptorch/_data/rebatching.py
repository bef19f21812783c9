"""Joining and cutting batches that have been collated."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from poptorch._trees import rebuild, tensors_of


def rebatched(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    """Make batches of `size` samples out of batches of any sizes."""
    parts, held = [], 0
    for batch in batches:
        parts.append(batch)
        held += _length(batch)
        while held >= size:
            whole, held = joined(parts), held - size
            parts = [_combined([whole], lambda columns: columns[0][size:])] if held else []
            yield _combined([whole], lambda columns: columns[0][:size])
    if parts and not drop_last:
        yield joined(parts)


def _length(batch: Any) -> int:
    lengths: list[int] = []
    _combined([batch], lambda columns: lengths.append(len(columns[0])) or columns[0])  # type: ignore[func-returns-value]
    return lengths[0]


def joined(parts: Sequence[Any]) -> Any:
    """Make one batch of several."""
    return _combined(parts, _concatenated) if len(parts) > 1 else parts[0]


def _concatenated(columns: Sequence[Any]) -> Any:
    if isinstance(columns[0], torch.Tensor):
        return torch.cat([torch.atleast_1d(column) for column in columns])
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    return type(columns[0])(itertools.chain(*columns))


def _combined(parts: Sequence[Any], combine: Callable[[Sequence[Any]], Any]) -> Any:
    """Apply `combine` to each field of the parts that has an entry for each sample, such as a list of names."""
    first = parts[0]
    if isinstance(first, torch.Tensor | np.ndarray) or (isinstance(first, list | tuple) and not tensors_of(first)):
        return combine(parts)
    if isinstance(first, list | tuple):
        fields = [_combined(column, combine) for column in zip(*parts)]
        return getattr(type(first), "_make", type(first))(fields)
    if isinstance(first, Mapping):
        result: Any = type(first)
        return result({key: _combined([part[key] for part in parts], combine) for key in first})
    return rebuild(first, map(combine, zip(*map(tensors_of, parts))))
