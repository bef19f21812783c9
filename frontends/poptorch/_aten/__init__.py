"""Converters: one small function for each ATen op that poprep's own ops express directly."""

from poptorch._aten import counting, elementwise, indexing, layers, losses, products, random, reductions, views
from poptorch._aten.registry import Call, Unsupported, converter_for
