"""Building the Graph of one micro-batch from an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import onnx

import poprep.onnx.converters  # noqa: F401  # Registers every converter.
from collectives import Grouping
from ipusim.eager import evaluate
from ipusim.errors import popart_exception
from ipusim.graph import Graph, Ir, Tensor
from ipusim.op import as_tuple
from ipusim.ops.shape import Identity
from ipusim.ops.transfer import HostLoad
from ipusim.site import Site
from ipusim.state import Stream, Variable
from ipusim.types import TensorType
from ipusim.value import Value
from poprep.onnx.registry import CONVERTERS, ONNX, OnnxNode
from poprep.onnx.tensors import device_dtype, host_dtype, narrowed
from poprep.training.model import Model
from poprep.training.seeds import Seeds


@dataclass(frozen=True)
class ImportSettings:
    replicas: int = 1
    training: bool = False
    constant_weights: bool = False
    input_types: Mapping[str, TensorType] = field(default_factory=dict)
    """These replace what the model says of its inputs."""


def import_model(proto: onnx.ModelProto, settings: ImportSettings) -> Model:
    return Importer(proto, settings).run()


class Importer:
    def __init__(self, proto: onnx.ModelProto, settings: ImportSettings) -> None:
        self.proto = proto
        self.settings = settings
        self.opsets = {entry.domain or ONNX: entry.version for entry in proto.opset_import}
        self.ir = Ir(settings.replicas)
        self.graph: Graph = self.ir.add_graph("micro_batch")
        self.tensors: dict[str, Tensor] = {}
        self.seeds = Seeds(self.graph)
        self._static: dict[Tensor, np.ndarray] = {}

    def run(self) -> Model:
        source = self.proto.graph
        if unknown := [node for node in source.node if (node.domain or ONNX, node.op_type) not in CONVERTERS]:
            listed = ", ".join(f"{node.op_type} (node '{node.name}')" for node in unknown)
            raise popart_exception(f"The model has unsupported ops: {listed}.")
        for initializer in source.initializer:
            self._add_initializer(initializer)
        for value in source.input:
            if value.name not in self.tensors:
                self._add_stream(value)
        for node in source.node:
            self._convert(node)
        return Model(self.ir, self.graph, self.tensors, self.seeds)

    def static_value(self, value: Value) -> np.ndarray:
        tensor = cast(Tensor, value)
        if tensor.data is not None:
            tensor.variable = None
            return tensor.data
        if tensor not in self._static:
            node = tensor.producer
            if node is None or node.op.effect:
                raise popart_exception(f"'{tensor.id}' must be a constant, but it is known only when the model runs.")
            self._static.update(zip(node.outputs, evaluate(node.op, [self.static_value(x) for x in node.inputs])))
        return self._static[tensor]

    def new_seed(self) -> Value:
        return self.seeds.derive()

    def _add_initializer(self, proto: onnx.TensorProto) -> None:
        data = narrowed(onnx.numpy_helper.to_array(proto), proto.name)
        if self.settings.constant_weights:
            self.tensors[proto.name] = self.ir.main.constant(data, proto.name)
        else:
            variable = Variable(proto.name, TensorType(data.shape, data.dtype), Grouping.strided(self.ir.replicas))
            self.tensors[proto.name] = self.ir.main.add_variable(variable, data.copy())

    def _add_stream(self, value: onnx.ValueInfoProto) -> None:
        declared = value.type.tensor_type
        given = self.settings.input_types.get(value.name)
        if given is None and not all(dim.HasField("dim_value") for dim in declared.shape.dim):
            raise popart_exception(f"The input '{value.name}' has no fixed shape. Give it one with InputShapeInfo.")
        given = given or TensorType([dim.dim_value for dim in declared.shape.dim], host_dtype(declared.elem_type))
        type = given.with_dtype(device_dtype(given.dtype))
        self.ir.streams[value.name] = Stream(value.name, type, "in")
        (self.tensors[value.name],) = self.graph.add(HostLoad(value.name, type), [], names=[value.name]).outputs

    def _convert(self, proto: onnx.NodeProto) -> None:
        domain = proto.domain or ONNX
        attributes = {attribute.name: _python_value(attribute) for attribute in proto.attribute}
        node = OnnxNode(proto, self.opsets.get(domain, 1), attributes, self)
        inputs = [self.tensors[name] if name else None for name in proto.input]
        with self.graph.building(Site(name=proto.name, source=proto.doc_string)):
            outputs = as_tuple(CONVERTERS[domain, proto.op_type](node, *inputs))
            for name, output in zip(proto.output, outputs):
                if name and output is not None:
                    # A converter may return its input, or one tensor twice, and each name needs its own.
                    tensor = Identity()(output) if output.id in self.tensors else output
                    self.tensors[name] = cast(Tensor, tensor)
                    self.graph.rename(self.tensors[name], name)


def _python_value(attribute: onnx.AttributeProto) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(convert, value))
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    return convert(onnx.helper.get_attribute_value(attribute))
