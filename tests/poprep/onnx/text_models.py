"""Models in ONNX's text format."""

import onnx.parser

from tests.frontends.popart.sessions import prepared


def parse(graph, opset=17, functions=""):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "ai.graphcore": 1, "own": 1]>'
    return onnx.parser.parse_model(f"{header}\n{graph}\n{functions}")


def session_of(model, anchors=None, **settings):
    """By default the model's outputs are the anchors."""
    return prepared(None, anchors or [y.name for y in model.graph.output], model=model.SerializeToString(), **settings)
