"""The softmax of attention in which a query may have nothing to attend to."""

from __future__ import annotations

from ipusim.graph import Tensor
from ipusim.op import Composite
from ipusim.ops.elementwise import Cast, where
from ipusim.ops.logic import IsNaN
from ipusim.ops.shape import Identity
from ipusim.ops.softmax import Softmax, SoftmaxGrad
from ipusim.value import Value


class MaskedSoftmax(Composite):
    """A line that is all minus infinity gives NaN, as in `Softmax`, but passes back zeros rather than NaN."""

    axis: int

    def expand(self, x: Value) -> Value:
        return Softmax(self.axis)(x)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return SoftmaxGrad(self.axis)(dy, where(IsNaN()(y), 0, y))


def expect_empty_lines(selected: Tensor) -> None:
    """If a `Softmax` produced this tensor, replace that op with `MaskedSoftmax`.

    Exporters follow a softmax with a `Where` that replaces lines of NaN. Those lines must not spoil the gradient.
    """
    node = selected.producer
    while node and isinstance(node.op, Identity | Cast):
        node = node.inputs[0].producer
    if node and type(node.op) is Softmax:
        node.op = MaskedSoftmax(node.op.axis)
