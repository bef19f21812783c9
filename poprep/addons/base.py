"""What the stand-ins have in common."""

from __future__ import annotations

from ipusim.op import Composite
from poprep.custom import CustomOp


class AddonsOp(CustomOp, abstract=True):
    namespace = "addons"


class AddonsComposite(AddonsOp, abstract=True):
    """Made of other ops by `expand`, because a kernel cannot reach other replicas or round in the middle."""

    infer = Composite.infer
