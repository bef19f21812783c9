"""What every front end's session is built on: one Program, its weights, and its place in the MPI job.

A front end checks its user's arguments and drives a `SessionCore`. The rest of poprep reaches that core with `core_of`,
and knows nothing else of the session.
"""

from poprep.job.distribution import Distribution, distribute
from poprep.session.core import SessionCore
from poprep.session.protocol import Session, Traits, core_of

__all__ = ["Distribution", "Session", "SessionCore", "Traits", "core_of", "distribute"]
