"""Digests of an ONNX model that leave out debug information and the values of its initializers."""

from __future__ import annotations

from collections.abc import Collection

import onnx

from poprep.files.digests import array_digest, digest
from poprep.onnx import external
from poprep.onnx.marks import BROADCAST_KEY, DEBUG_ID, FROZEN_KEY, SHARING_KEY, metadata
from poprep.onnx.model import opsets_of, saved_state_names
from poprep.onnx.structure import all_graphs, all_tensors, model_nodes
from poprep.onnx.tensors import to_array


def structure_digest(model: onnx.ModelProto) -> str:
    """Digest the model without its initializers' values. Constants inside nodes count, because importing folds them."""
    graph, state = model.graph, saved_state_names(model.graph)
    inputs = [x for x in graph.input if x.name not in state]
    outputs = [onnx.ValueInfoProto(name=x.name) for x in graph.output]
    bare = onnx.ModelProto(
        graph=onnx.GraphProto(node=graph.node, input=inputs, output=outputs), functions=model.functions
    )
    for inner in all_graphs(bare.graph):
        for value in (inner, *inner.input, *inner.output):
            value.ClearField("doc_string")
    for node in model_nodes(bare):
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
        for attribute in [attribute for attribute in node.attribute if attribute.name == DEBUG_ID]:
            node.attribute.remove(attribute)
    initializers = [(x.name, x.data_type, list(x.dims)) for x in graph.initializer if x.name not in state]
    marks = [sorted(metadata(model, key).items()) for key in (FROZEN_KEY, BROADCAST_KEY, SHARING_KEY)]
    elsewhere = [array_digest(to_array(x)) for x in all_tensors(bare) if external.is_external(x)]
    described = repr([sorted(opsets_of(model).items()), initializers, marks, elsewhere])
    return digest(bare.SerializeToString(deterministic=True), described)


def value_digests(model: onnx.ModelProto, names: Collection[str]) -> dict[str, str]:
    """Digest the value of each of these initializers."""
    wanted = set(names)
    return {x.name: array_digest(to_array(x)) for x in model.graph.initializer if x.name in wanted}
