"""The Builder: one graph of an ONNX model, under construction."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ipusim.errors import popart_exception
from ipusim.types import check
from popart.builder.annotating import Annotating
from popart.builder.attributes import make_attribute
from popart.builder.choosing import ChoosingWeights
from popart.builder.debug import DebugContext, as_context, record
from popart.builder.draft import Draft
from popart.builder.graphcore import AiGraphcoreOpset1
from popart.builder.methods import Request, strings
from popart.builder.opsets import defaultAiGraphcoreOpset, defaultAiOnnxOpset, opset_class
from popart.builder.scopes import AttributeContextManager, Scopes
from popart.builder.tensor_settings import InputSettings, VariableSettings
from popart.enums import ReplicatedStreamMode
from popart.logs import TRACE
from popart.tensorinfo import TensorInfo, lower_case_name, onnx_type
from poprep.compiler.groups import GroupRule
from poprep.onnx import marks
from poprep.onnx.files import ModelSource
from poprep.onnx.left_out import initializer_of
from poprep.onnx.registry import ONNX
from poprep.onnx.structure import sorted_nodes
from poprep.onnx.writing import save_initializers, serialise, write_model

Context = DebugContext | str

_CHECKED_AT_ONCE = {"Conv", "MultiConv", "AveragePool", "MaxPool", "Pad"}
"""PopART refuses these ops' bad arguments when they are added, and those of all others when a session is made."""


def _fixed_opset(version: int) -> property:
    doc = f"ONNX's ops in opset {version}. Raises RuntimeError if the Builder uses another."
    return property(lambda builder: builder.aiOnnxOpsetVersion(version), doc=doc)


class Builder(Annotating, ChoosingWeights):
    """Builds an ONNX model, op by op. Tensors are known by their ids, which are strings.

        builder = popart.Builder()
        x = builder.addInputTensor("FLOAT", [8, 3])
        w = builder.addInitializedInputTensor(np.ones((3, 1), np.float32))
        y = builder.aiOnnx.matmul([x, w])
        model = builder.getModelProto()

    `aiOnnx` holds ONNX's ops and `aiGraphcore` PopART's own. `modelProtoOrFilename` continues an existing model, from
    its bytes or its path. `opsets` chooses versions, as in `{"ai.onnx": 11}`.
    """

    def __init__(
        self,
        modelProtoOrFilename: ModelSource | None = None,
        opsets: Mapping[str, int] | None = None,
        builderCore: Builder | None = None,
    ) -> None:
        """`builderCore` is for `createSubgraphBuilder`."""
        self._parent = builderCore
        self._producers, self._scopes = {}, Scopes()
        self._initializers: set[str] = set()
        self._values: dict[str, onnx.ValueInfoProto] = {}
        self._onnx_ops: Any = None
        if builderCore:
            self._model: Draft = builderCore._model
            self._graph = onnx.GraphProto(name=f"subgraph_{next(self._model.serials)}")
        else:
            self._model = Draft(modelProtoOrFilename)
            self._graph = self._model.proto.graph
            self._adopt_graph()
        for domain, version in (opsets or {}).items():
            self._model.use_opset(domain or ONNX, version)
        self.aiGraphcore = self.aiGraphcoreOpset1 = AiGraphcoreOpset1(self)

    @property
    def aiOnnx(self) -> Any:
        """ONNX's ops. The first use fixes the opset, to 10 unless another has been chosen."""
        if self._onnx_ops is None:
            self._onnx_ops = opset_class(self._model.opsets.setdefault(ONNX, defaultAiOnnxOpset))(self)
        return self._onnx_ops

    aiOnnxOpset6, aiOnnxOpset7, aiOnnxOpset8 = map(_fixed_opset, (6, 7, 8))
    aiOnnxOpset9, aiOnnxOpset10, aiOnnxOpset11 = map(_fixed_opset, (9, 10, 11))

    def aiOnnxOpsetVersion(self, version: int) -> Any:
        """Choose ONNX's opset and return its ops. Raise RuntimeError if another is already in use."""
        self._model.use_opset(ONNX, version)
        return self.aiOnnx

    def createSubgraphBuilder(self) -> Builder:
        """Return a Builder for the body of a call, a loop or a branch. It can read this Builder's tensors."""
        return Builder(builderCore=self)

    def setGraphName(self, name: str) -> None:
        """Name the graph, for error messages and the ONNX file."""
        self._graph.name = name

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        """Say how many replicas will run the model, so that shapes that depend on their number are known."""
        self._model.inference.replicas = replicationFactor
        self._model.metadata[marks.REPLICAS_KEY] = str(replicationFactor)

    def addInputTensor(self, *arguments: Any, **keywords: Any) -> str:
        """Add an input that the host feeds for each micro-batch, and return its id.

        The arguments are `(tensorInfo)` or `(dataType, shape)`, then optionally InputSettings and a name. The shape is
        that of one micro-batch on one replica.
        """
        rest = list(arguments)
        if "tensorInfo" in keywords or (rest and isinstance(rest[0], TensorInfo)):
            info = rest.pop(0) if rest else keywords.pop("tensorInfo")
        elif len(rest) + len(keywords.keys() & {"dataType", "shape"}) >= 2:
            info = TensorInfo(*(rest.pop(0) if rest else keywords.pop(key) for key in ("dataType", "shape")))
        else:
            raise TypeError(
                "addInputTensor(): incompatible function arguments. Give a TensorInfo, or a type and a shape."
            )
        settings = rest.pop(0) if rest and isinstance(rest[0], InputSettings) else keywords.pop("settings", None)
        name = self._new_input_name("input", *rest, **keywords)
        self._add_input(name, helper.make_tensor_type_proto(onnx_type(info.dataType()), info.shape()))
        self._model.inference.declare(name, self._values[name].type)
        if settings and settings.replicatedStreamMode() is ReplicatedStreamMode.Broadcast:
            self._model.metadata[marks.BROADCAST_KEY + name] = "1"
        return name

    def addInitializedInputTensor(
        self,
        initVal: np.ndarray,
        variableSettings: VariableSettings | Context | None = None,
        debugContext: Context = "",
    ) -> str:
        """Add a weight that starts as a copy of `initVal`, and return its id. `debugContext` names it.

        If `variableSettings` makes several groups of replicas, the first axis of `initVal` has a value for each.
        """
        if not isinstance(variableSettings, VariableSettings):
            debugContext = variableSettings or debugContext
            variableSettings = VariableSettings()
        variableSettings.verify()
        tensor = initializer_of(np.asarray(initVal))
        name = tensor.name = self._new_input_name("init_input", debugContext)
        sharing = variableSettings._sharing()
        if sharing != GroupRule():
            self._model.metadata[marks.SHARING_KEY + name] = sharing.dumps()
        self._graph.initializer.append(tensor)
        self._add_input(name, helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
        self._declare_initializer(tensor, sharing)
        return name

    def addUntypedInputTensor(self, debugContext: Context = "") -> str:
        """Add an input to a subgraph that takes its type from the caller, and return its id."""
        check(self._parent, "Can not add untyped tensors to the top-level graph. Use addInputTensor.")
        name = self._new_input_name("input", debugContext)
        self._add_input(name, None)
        return name

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        """Declare a tensor of an enclosing graph as an input of this subgraph, under the same id."""
        check(
            self._parent and self._parent._knows(tensorId),
            f"Failed to add unrecognised Tensor '{tensorId}' from higher scope: no enclosing graph has it.",
        )
        self._add_input(tensorId, None)

    def addOutputTensor(self, outputName: str) -> None:
        """Make a tensor an output of this graph. What a session returns depends on its DataFlow instead."""
        self._graph.output.add(name=outputName, type=self._type_of(outputName))

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: Context = "",
    ) -> list[str]:
        """Add a node of any type, and return its outputs' ids. A session needs a `poprep.CustomOp` that defines it."""
        if domain not in ("", ONNX):
            self._model.opsets.setdefault(domain, opVersion)
        request = Request(opName, domain or ONNX, strings(inputs), numOutputs, dict(attributes), as_context(name))
        return self._add_node(request)

    def reshape_const(self, aiOnnx: Any, args: Sequence[str], shape: Sequence[int], debugContext: Context = "") -> str:
        """Reshape `args[0]` to a list of lengths, with the ops of `aiOnnx`, and return the result's id."""
        lengths = aiOnnx.constant(np.array(shape, np.int64), debugContext=debugContext)
        return aiOnnx.reshape([*args, lengths], debugContext=debugContext)

    def checkpointOutput(self, nodeOutputNames: Sequence[str]) -> list[str]:
        """Return copies that are kept for the backward pass, where recomputation would make them again."""
        with AttributeContextManager(self._scopes, marks.CHECKPOINT, 1):
            return [self.aiGraphcore.nop([name]) for name in strings(nodeOutputNames)]

    def getInputTensorIds(self) -> list[str]:
        """Return the ids of the graph's inputs, weights included."""
        return [value.name for value in self._graph.input]

    def getOutputTensorIds(self) -> list[str]:
        """Return the ids that were given to `addOutputTensor`."""
        return [value.name for value in self._graph.output]

    def getValueTensorIds(self) -> list[str]:
        """Return the ids of all ops' outputs."""
        return list(self._producers)

    def getTensorShape(self, id: str) -> list[int]:
        """Return the shape on one replica. A length that is not known yet, such as a symbolic batch size, is 0."""
        type = self._type_of(id).tensor_type
        if not type.HasField("shape"):
            raise self._unknown(id, "shape")
        return [dim.dim_value for dim in type.shape.dim]

    def getTensorDtypeString(self, id: str) -> str:
        """Return NumPy's name for the tensor's element type, such as "float32"."""
        if element := self._type_of(id).tensor_type.elem_type:
            return lower_case_name(element)
        raise self._unknown(id, "data type")

    def getModelProto(self) -> bytes:
        """Return the model as the bytes that a session or `onnx.load_from_string` takes."""
        return serialise(self._finished())

    def saveModelProto(self, filename: str | os.PathLike[str]) -> None:
        """Write the model to an ONNX file."""
        write_model(self._finished(), filename)

    def saveInitializersExternally(self, ids: Sequence[str], filename: str | os.PathLike[str]) -> None:
        """Move these initializers' data out of the model, to the end of a file that the model then refers to."""
        save_initializers(self._model.proto, strings(ids), filename)

    def _add_node(self, request: Request) -> list[str]:
        for name in filter(None, request.inputs):
            check(self._knows(name), f"Unknown tensor '{name}' given to {request.op_type}: this graph has no such id.")
        model, context = self._model, request.context
        model.opsets.setdefault(
            request.domain, defaultAiOnnxOpset if request.domain == ONNX else defaultAiGraphcoreOpset
        )
        attributes = {**self._scopes.attributes, **request.attributes, marks.DEBUG_ID: next(model.serials)}
        outputs = [model.new_name(self.getNameScope(f"{request.op_type}:{i}")) for i in range(request.output_count)]
        node = onnx.NodeProto(
            op_type=request.op_type,
            domain="" if request.domain == ONNX else request.domain,
            name=self.getNameScope(context._name),
            doc_string=context._source,
            input=request.inputs,
            output=outputs,
            attribute=list(itertools.starmap(make_attribute, attributes.items())),
        )
        refusal = model.inference.add(node)
        if refusal and request.op_type in _CHECKED_AT_ONCE:
            raise refusal
        self._graph.node.append(node)
        logging.getLogger("popart.builder").log(TRACE, "Adding %s.%s", request.domain, request.op_type)
        record(context, "popart_builder", api=request.op_type, inputs=request.inputs, outputs=outputs)
        self._producers.update(dict.fromkeys(outputs, self._graph.node[-1]))
        for name in outputs:
            if name in model.inference.types:
                self._graph.value_info.add(name=name, type=model.inference.types[name])
        return outputs

    def _as_subgraph(self) -> onnx.GraphProto:
        return self._graph

    def _finished(self) -> onnx.ModelProto:
        model = self._model.finished()
        if self._parent:
            return helper.make_model(self._graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        return model

    def _adopt_graph(self) -> None:
        """Learn the names and types of the model that this Builder continues."""
        proto, graph, inference = self._model.proto, self._graph, self._model.inference
        replicas = self._model.metadata.get(marks.REPLICAS_KEY)
        inference.replicas, sharings = int(replicas) if replicas else None, marks.sharings(proto)
        for tensor in graph.initializer:
            self._declare_initializer(tensor, sharings.get(tensor.name, GroupRule()))
        for value in graph.input:
            self._values[value.name] = value
            if value.name not in self._initializers:
                inference.declare(value.name, value.type)
        declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        for node in sorted_nodes(graph.node):
            inference.add(node)
            for name in filter(None, node.output):
                self._producers[name] = node
                if name in declared and not self._type_of(name).tensor_type.HasField("shape"):
                    inference.declare(name, declared[name])

    def _declare_initializer(self, tensor: onnx.TensorProto, sharing: GroupRule) -> None:
        replicas = self._model.inference.replicas
        grouped = sharing.grouping(replicas).count > 1 if replicas else sharing.kind != "All"
        self._initializers.add(tensor.name)
        self._model.inference.declare_initializer(tensor, tensor.dims[1:] if grouped else tensor.dims)

    def _new_input_name(self, default: str, debugContext: Context = "") -> str:
        return self._model.new_name(self.getNameScope(as_context(debugContext)._name or default))

    def _add_input(self, name: str, type: onnx.TypeProto | None) -> None:
        self._values[name] = self._graph.input.add(name=name, type=type)

    def _knows(self, name: str) -> bool:
        here = name in self._producers or name in self._values or name in self._initializers
        return here or (self._parent is not None and self._parent._knows(name))

    def _type_of(self, name: str) -> onnx.TypeProto:
        check(
            self._knows(name), f"'{name}' is not an input or output tensor. Must be an id that this Builder returned."
        )
        return self._model.inference.types.get(name, onnx.TypeProto())

    def _unknown(self, name: str, what: str) -> popart_exception:
        cause = self._model.inference.failures.get(
            name, "It depends on an untyped input or an op without a definition."
        )
        return popart_exception(f"The {what} of '{name}' is not known. {cause}")
