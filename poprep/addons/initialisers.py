"""The initial values of popxl-addons' variables.

None are drawn while weights are left out (see `poprep.without_weights`). Those that a program leaves undefined, with
`empty=True`, are zeros rather than `np.empty`: benchmarks run on them, and every rank must have the same weights.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import numpy as np

from poprep.host.weightless import is_weightless, placeholder


def wrap_addons_initialisers() -> None:
    """Wrap the methods of `VariableFactory` that make data, if the program uses addons."""
    if module := sys.modules.get("popxl_addons.variable_factory"):
        _wrap(module.VariableFactory)


@cache
def _wrap(factory: Any) -> None:
    construct, draw = factory.__init__, factory.next_data

    def construct_undrawn(self: Any, data_iter: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, _undrawn(data_iter), *args, **kwargs)

    @wraps(draw)
    def next_data(self: Any, empty: bool = False) -> Any:
        return np.zeros(_host_shape(self), self.dtype.as_numpy()) if empty else draw(self)

    factory.__init__ = _while_weightless(construct_undrawn, construct)
    factory.next_data = _while_weightless(_no_data, next_data)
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
    return placeholder(_host_shape(factory), factory.dtype.as_numpy())


def _host_shape(factory: Any) -> tuple[int, ...]:
    groups, shape = factory.replica_grouping.num_groups, factory.meta_shape or factory.shape
    return (groups, *shape) if groups > 1 else shape
