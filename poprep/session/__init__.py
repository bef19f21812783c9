"""The session core that both front ends drive: one Program, its host weights, and its place in the MPI job."""

from poprep.session.core import SessionCore
from poprep.session.distribution import Distribution, distribute

__all__ = ["Distribution", "SessionCore", "distribute"]
