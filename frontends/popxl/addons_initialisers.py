"""Keeping popxl-addons from drawing initial values while weights are left out (see `poprep.without_weights`)."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import numpy as np

from poprep.weightless import is_weightless, placeholder


def skip_addons_initialisers() -> None:
    """Wrap the methods of `VariableFactory` that make data, if weights are left out and the program uses addons."""
    if is_weightless() and (module := sys.modules.get("popxl_addons.variable_factory")):
        _wrap(module.VariableFactory)


@cache
def _wrap(factory: Any) -> None:
    construct = factory.__init__

    def construct_undrawn(self: Any, data_iter: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, _undrawn(data_iter), *args, **kwargs)

    factory.__init__ = _while_weightless(construct_undrawn, construct)
    factory.next_data = _while_weightless(_no_data, factory.next_data)
    # It would create files of zeros, which the next real run would take for its weights.
    factory.next_memmap = _while_weightless(_no_data, factory.next_memmap)


def _while_weightless(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (replacement if is_weightless() else original)(*args, **kwargs)

    return method


def _undrawn(data_iter: Any) -> Any:
    """A factory draws two whole samples to learn their shape. A SciPy distribution's `size` already tells it."""
    is_distribution = isinstance(data_iter, partial) and getattr(data_iter.func, "__name__", "") == "rvs"
    if not is_distribution or data_iter.keywords.get("size") is None:
        return data_iter
    size, sample = np.atleast_1d(data_iter.keywords["size"]).tolist(), data_iter(size=None)
    return data_iter if np.ndim(sample) else partial(placeholder, size, np.asarray(sample).dtype)


def _no_data(factory: Any, *_: Any, **__: Any) -> np.ndarray:
    groups, shape = factory.replica_grouping.num_groups, factory.meta_shape or factory.shape
    return placeholder((groups, *shape) if groups > 1 else shape, factory.dtype.as_numpy())
