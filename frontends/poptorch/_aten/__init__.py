"""Converters: one small function for each ATen op that poprep's own ops express directly."""

from poptorch._aten import (
    complex_numbers,
    elementwise,
    indexing,
    layers,
    linear_systems,
    losses,
    products,
    random,
    reductions,
    views,
)
from poptorch._aten.decompositions import decomposition_for
from poptorch._aten.lists import for_each
from poptorch._aten.registry import Call, Unsupported, converter_for
