"""Comparing results bit for bit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from poprep.testing.jobs import Result, run_on_ranks

_HOW_TO_TRACE = (
    "To find the op, run the session inside `with poprep.trace(session) as trace:`, call trace.save with another path "
    "for each number of ranks, and give two of the files to poprep.first_difference or `poprep diff`."
)


def assert_same_on_ranks(
    fn: Callable[..., Result], ranks: Sequence[int] = (1, 2, 4), *args: Any, **options: Any
) -> Result:
    """Run `fn(*args)` once for each number of `ranks`, and return the result that every rank of every job must give.

    Results may be arrays, numbers and strings, in any nesting of lists, tuples, dicts and dataclasses. `options` are
    those of `run_on_ranks`. Under "poprun", `replicas` defaults to the least number that all `ranks` divide.
    """
    __tracebackhide__ = True
    if sum(ranks) < 2:
        raise ValueError(f"ranks is {ranks}, which leaves nothing to compare. Give several counts, such as (1, 2, 4).")
    if options.get("launcher") == "poprun":
        options.setdefault("replicas", math.lcm(*ranks))
    results = (
        (f"rank {rank} of {count}", result)
        for count in ranks
        for rank, result in enumerate(run_on_ranks(fn, count, *args, **options))
    )
    first, expected = next(results)
    for other, result in results:
        for difference in _differences(expected, result, "result"):
            raise AssertionError(f"The results of {first} and {other} differ: {difference}.\n{_HOW_TO_TRACE}")
    return expected


def _differences(a: Any, b: Any, path: str) -> Iterator[str]:
    if type(a) is not type(b):
        yield f"{path} is of type {type(a).__name__} against {type(b).__name__}"
    elif isinstance(a, Mapping):
        if a.keys() != b.keys():
            yield f"{path} has the keys {list(a)} against {list(b)}"
        else:
            for key in a:
                yield from _differences(a[key], b[key], f"{path}[{key!r}]")
    elif isinstance(a, list | tuple):
        if len(a) != len(b):
            yield f"{path} has {len(a)} items against {len(b)}"
        for index, pair in enumerate(zip(a, b)):
            yield from _differences(*pair, f"{path}[{index}]")
    elif dataclasses.is_dataclass(a):
        for field in dataclasses.fields(a):
            yield from _differences(getattr(a, field.name), getattr(b, field.name), f"{path}.{field.name}")
    elif isinstance(a, float | complex) or hasattr(a, "__array__"):
        yield from _array_differences(np.asarray(a), np.asarray(b), path)
    elif a != b:
        yield f"{path} is {a!r} against {b!r}"


def _array_differences(a: np.ndarray, b: np.ndarray, path: str) -> Iterator[str]:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        yield f"{path} is {a.dtype}{list(a.shape)} against {b.dtype}{list(b.shape)}"
    elif a.dtype.hasobject:
        yield from _differences(a.tolist(), b.tolist(), path)
    elif (unequal := _unequal_bits(a, b)).any():
        index = tuple(np.argwhere(unequal)[0].tolist())
        count = f" ({unequal.sum()} of {a.size} elements differ)" if a.ndim else ""
        yield f"{path}{list(index) or ''} is {a[index]!s} against {b[index]!s}{count}"


def _unequal_bits(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compare elements by their bits, so 0.0 differs from -0.0. All NaNs count as one value."""
    raw = np.dtype((np.void, a.itemsize))
    return (a.view(raw) != b.view(raw)) & ~((a != a) & (b != b))
