"""Building ONNX models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ipusim.site import user_source
from popart.enums import ReductionType
from popart.tensorinfo import TensorInfo

__all__ = ["Builder", "TensorInfo"]

_OPSET = 10


class Builder:
    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("ai.graphcore", 1)]
        self._model = helper.make_model(helper.make_graph([], "BuilderGraph", [], []), opset_imports=opsets)
        self._names: set[str] = set()
        self.aiOnnx = _OnnxOps(self)
        self.aiGraphcore = _GraphcoreOps(self)

    def addInputTensor(self, tensorInfo: TensorInfo, debugContext: str = "") -> str:
        name, type = self._new_name(debugContext or "input"), tensorInfo._type
        element = helper.np_dtype_to_tensor_dtype(type.dtype)
        self._model.graph.input.append(helper.make_tensor_value_info(name, element, type.shape))
        return name

    def addInitializedInputTensor(self, initVal: np.ndarray, debugContext: str = "") -> str:
        name = self._new_name(debugContext or "init_input")
        self._model.graph.initializer.append(onnx.numpy_helper.from_array(initVal, name))
        return name

    def getModelProto(self) -> bytes:
        return self._model.SerializeToString()

    def _add_node(self, op_type: str, domain: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        outputs = [self._new_name(f"{op_type}:{index}") for index in range(count)]
        node = helper.make_node(op_type, inputs, outputs, doc_string=user_source(), domain=domain, **attributes)
        self._model.graph.node.append(node)
        return outputs

    def _new_name(self, base: str) -> str:
        name, number = base, 0
        while name in self._names:
            number += 1
            name = f"{base}/{number}"
        self._names.add(name)
        return name


class _OnnxOps:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __getattr__(self, method: str) -> Callable[..., str | list[str]]:
        names = {schema.name.lower(): schema.name for schema in onnx.defs.get_all_schemas()}
        if method not in names:
            raise AttributeError(f"ONNX has no op '{method}'.")
        schema = onnx.defs.get_schema(names[method], _OPSET)

        def add(args: Sequence[str], num_outputs: int = 1, **attributes: Any) -> str | list[str]:
            outputs = self._builder._add_node(schema.name, "", args, num_outputs, **attributes)
            return outputs if schema.max_output > 1 else outputs[0]

        return add


class _GraphcoreOps:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def nllloss(self, args: Sequence[str], reduction: ReductionType = ReductionType.Mean) -> str:
        name = "None" if reduction is ReductionType.NoReduction else reduction.name
        return self._builder._add_node("Nll", "ai.graphcore", args, 1, reduction=name)[0]
