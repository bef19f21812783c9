"""Collectives over replicas that live on MPI ranks, with one order of summation.

This package knows arrays and replica numbers, never graphs. `reference` defines each collective without MPI;
`distributed` gives the same bytes however the replicas are split over ranks. Importing it does not load MPI.
"""

from collectives.errors import CollectiveError, GroupingError
from collectives.grouping import Grouping
from collectives.layout import Layout
from collectives.operators import Operator

__all__ = ["CollectiveError", "Grouping", "GroupingError", "Layout", "Operator"]
