"""Collectives over replicas that live on MPI ranks, with one order of summation.

This package knows arrays and replica numbers, never graphs. `reference` defines each collective without MPI;
`distributed` gives the same bytes however the replicas are split over ranks. Importing it loads neither MPI
nor NumPy, since poprun and the pytest plugin need only what it knows about launchers.
"""

from typing import TYPE_CHECKING

from poprep_collectives.errors import CollectiveError, GroupingError
from poprep_collectives.layout import Layout
from poprep_collectives.lazy import lazy_exports

if TYPE_CHECKING:
    from poprep_collectives.grouping import Grouping
    from poprep_collectives.operators import Operator
else:
    __getattr__, __dir__, _ = lazy_exports(__name__, {".grouping": "Grouping", ".operators": "Operator"})

__all__ = ["CollectiveError", "Grouping", "GroupingError", "Layout", "Operator"]
