"""What the stand-ins have in common."""

from __future__ import annotations

from ipusim.op import Composite
from poprep.compiler.custom import CustomOp


class AddonsOp(CustomOp, abstract=True):
    """A custom op that poprep ships. Its name cannot clash with that of a user's op."""

    namespace = "addons"


class AddonsComposite(AddonsOp, abstract=True):
    """Made of other ops by `expand`, because a kernel cannot reach other replicas or round in the middle."""

    infer = Composite.infer
