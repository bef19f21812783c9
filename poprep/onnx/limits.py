"""What PopART refuses in the opsets that it imports. Newer models get the whole of ONNX."""

from __future__ import annotations

from ipusim.types import check
from poprep.onnx.registry import GRAPHCORE, OnnxNode

LAST_POPART_OPSET = 11


def follows_popart(node: OnnxNode) -> bool:
    """Tell whether the node's opset is one that PopART imports, so that PopART's reading of it holds."""
    return node.proto.domain != GRAPHCORE and node.opset <= LAST_POPART_OPSET


def check_popart_limit(node: OnnxNode, condition: object, message: str) -> None:
    """Refuse what an IPU could not run, and as PopART does: when a session is made, not while the model is built."""
    check(
        condition or node.shapes_only or not follows_popart(node),
        f"{message} PopART has this limit up to opset {LAST_POPART_OPSET}; a model of a newer opset is free of it.",
    )
