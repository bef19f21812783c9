"""Random ops."""

from __future__ import annotations

from ipusim.ops import random
from ipusim.types import BOOL
from ipusim.value import Value, full
from poprep.onnx.registry import OnnxNode, converts


@converts("Dropout")
def dropout(node: OnnxNode, x: Value) -> tuple[Value, Value]:
    if not node.training:
        return x, full(x.shape, BOOL, True)
    return random.dropout(x, node.seed(), node.get("ratio", 0.5))
