"""The types of a model's tensors while it is being built, one node at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ipusim.errors import popart_exception
from ipusim.types import INT32, UINT32, TensorType
from poprep.onnx.converters.custom import converter_for
from poprep.onnx.importer import Importer, ImportSettings
from poprep.onnx.registry import GRAPHCORE, ONNX
from poprep.onnx.structure import used_names
from poprep.onnx.tensors import attribute_value, device_dtype, narrowed, static_type, to_array, type_proto

_SMALL = 4096
"""Initializers of up to this many elements keep their values here, because they may be shapes or axes."""
_NEED_REPLICAS = {"ReplicatedReduceScatter", "ReplicatedAllGather"}


class TypeInference:
    """Converts each node on a scratch Graph. Where that fails, ONNX's own shape inference is used.

    Names are unique across a model and its subgraphs, so one scope serves them all.
    """

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.types: dict[str, onnx.TypeProto] = {}
        self.failures: dict[str, popart_exception] = {}
        """Why a node's outputs could not be converted."""
        self.replicas: int | None = None
        self._opsets = opsets
        self._importer = Importer(ImportSettings(training=True, shapes_only=True), opsets)

    def declare(self, name: str, type: onnx.TypeProto, data: np.ndarray | None = None) -> None:
        self.types[name] = type
        graph, static = self._importer.graph, static_type(type)
        if data is not None:
            tensor = graph.constant(narrowed(data, name, saturate=True), name)
            self._importer.statics.weights.add(tensor)
            self._importer.bind(name, tensor)
        elif static:
            self._importer.bind(name, graph.add_input(name, static.with_dtype(device_dtype(static.dtype))))

    def declare_initializer(self, tensor: onnx.TensorProto, shape: Sequence[int]) -> None:
        """Add an initializer that has `shape` on each replica."""
        small = list(shape) == list(tensor.dims) and np.prod(shape) <= _SMALL
        type = onnx.helper.make_tensor_type_proto(tensor.data_type, shape)
        self.declare(tensor.name, type, to_array(tensor) if small else None)

    def add(self, node: onnx.NodeProto) -> popart_exception | None:
        """Infer the node's outputs. If all its inputs are known and its converter refuses them, return the reason."""
        refusal, tensors = None, self._importer.tensors
        self._importer.ir.replicas = self.replicas or 1
        covered = converter_for(node, self._opsets) and (self.replicas or node.op_type not in _NEED_REPLICAS)
        if covered and all(name in tensors for name in used_names(node)):
            try:
                self._importer.convert(node)
            except popart_exception as error:
                refusal = error
                self.failures.update(dict.fromkeys(node.output, error))
        converted = {name: tensors[name].type for name in node.output if name in tensors}
        if any(tensors[name] in self._importer.sequences for name in converted):
            self.types.update(self._by_schema(node))
            return None
        # Converters compute 64-bit integers in 32 bits, but the model keeps ONNX's types.
        certain = len(converted) == len(node.output) and all(t.dtype not in (INT32, UINT32) for t in converted.values())
        inferred = {} if certain else self._by_schema(node)
        for name in filter(None, node.output):
            if name in converted:
                self.types[name] = _widened(converted[name], inferred.get(name))
            elif name in inferred:
                self.declare(name, inferred[name])
        return refusal

    def _by_schema(self, node: onnx.NodeProto) -> dict[str, onnx.TypeProto]:
        if not all(name in self.types for name in node.input if name):
            return {}
        types = {name: self.types[name] for name in used_names(node) if name in self.types}
        if (node.domain, node.op_type) == (GRAPHCORE, "Nll") and len(node.input) == 2:
            return {node.output[0]: _loss_type(node, *(types[name] for name in node.input))}
        if node.domain not in ("", ONNX):
            return {}
        version = self._opsets[ONNX]
        try:
            schema = onnx.defs.get_schema(node.op_type, version)
            opsets = [onnx.helper.make_opsetid("", version)]
            return onnx.shape_inference.infer_node_outputs(schema, node, types, opset_imports=opsets)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
            return self._like_inputs(node)

    def _like_inputs(self, node: onnx.NodeProto) -> dict[str, onnx.TypeProto]:
        """PopART leaves element types to the session, so logical ops have a shape whatever their inputs hold."""
        known = [static_type(self.types[name]) for name in node.input if name]
        if node.op_type not in ("And", "Or", "Xor", "Not") or len({x and x.shape for x in known}) != 1 or not known[0]:
            return {}
        return {node.output[0]: type_proto(known[0].with_dtype(bool))}


def _widened(converted: TensorType, inferred: onnx.TypeProto | None) -> onnx.TypeProto:
    type = type_proto(converted)
    wide = (onnx.TensorProto.INT64, onnx.TensorProto.UINT64)
    if inferred is not None and inferred.tensor_type.elem_type in wide and converted.dtype in (INT32, UINT32):
        type.tensor_type.elem_type = inferred.tensor_type.elem_type
    return type


def _loss_type(node: onnx.NodeProto, probabilities: onnx.TypeProto, labels: onnx.TypeProto) -> onnx.TypeProto:
    type = onnx.helper.make_tensor_type_proto(probabilities.tensor_type.elem_type, [])
    if any(a.name == "reduction" and attribute_value(a) == "None" for a in node.attribute):
        type.tensor_type.shape.CopyFrom(labels.tensor_type.shape)
    return type
