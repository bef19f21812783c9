"""Collectives over replicas that live on MPI ranks, with one order of summation.

This package knows arrays and replica numbers, never graphs. `reference` defines each collective without MPI;
`distributed` gives the same bytes however the replicas are split over ranks. Importing it does not load MPI.
"""

from poprep_collectives.errors import CollectiveError, GroupingError
from poprep_collectives.grouping import Grouping
from poprep_collectives.layout import Layout
from poprep_collectives.operators import Operator

__all__ = ["CollectiveError", "Grouping", "GroupingError", "Layout", "Operator"]
