"""Edits to a finished ONNX model."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Collection, Sequence

import onnx
from onnx import TensorProto

from ipusim.types import check
from popart.builder.methods import strings
from poprep.onnx.files import ModelSource, read_model
from poprep.onnx.model import opsets_of
from poprep.onnx.pytorch_notes import call_of
from poprep.onnx.registry import ONNX
from poprep.onnx.retyping import retype
from poprep.onnx.structure import model_nodes, remove_named, used_names
from poprep.onnx.tensors import host_dtype
from poprep.onnx.writing import save_initializers, serialise


def _conversion(old: int, new: int) -> Callable[[GraphTransformer], None]:
    def convert(self: GraphTransformer) -> None:
        retype(self._model, old, new)

    convert.__doc__ = (
        f"Change the type {TensorProto.DataType.Name(old)} to {TensorProto.DataType.Name(new)} in every input, "
        "initializer and op. A finite float that is too large becomes the largest value."
    )
    return convert


class GraphTransformer:
    """Edits a finished model, given as a path or as bytes. `getModelProto` returns the result."""

    def __init__(self, modelProtoOrFilename: ModelSource) -> None:
        self._model = read_model(modelProtoOrFilename)

    def getModelProto(self) -> bytes:
        """Return the edited model, as the bytes that a session takes."""
        return serialise(self._model)

    convertFloatsToHalfs = _conversion(TensorProto.FLOAT, TensorProto.FLOAT16)
    convertDoublesToFloats = _conversion(TensorProto.DOUBLE, TensorProto.FLOAT)
    convertDoublesToHalfs = _conversion(TensorProto.DOUBLE, TensorProto.FLOAT16)
    convertBFloats16ToFloat32 = _conversion(TensorProto.BFLOAT16, TensorProto.FLOAT)
    convertINT8ToINT32 = _conversion(TensorProto.INT8, TensorProto.INT32)
    convertINT16ToINT32 = _conversion(TensorProto.INT16, TensorProto.INT32)
    convertUINT8ToINT32 = _conversion(TensorProto.UINT8, TensorProto.INT32)
    convertUINT16ToINT32 = _conversion(TensorProto.UINT16, TensorProto.INT32)

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        """Change INT64 to INT32. A value that does not fit raises popart_exception, or with `clip` is clipped."""
        edited = copy.deepcopy(self._model)  # A value that does not fit must leave the model as it was.
        retype(edited, TensorProto.INT64, TensorProto.INT32, clip)
        self._model = edited

    def convertInitializersToConstants(self, ids: Sequence[str]) -> None:
        """Replace these initializers by Constant nodes, which neither learn nor are saved in checkpoints."""
        graph, names = self._model.graph, dict.fromkeys(strings(ids))
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        for name in names:
            check(name in initializers, f"TensorId {name} not in the model initalizers")  # PopART's spelling.
        nodes = [
            *(onnx.helper.make_node("Constant", [], [name], value=initializers[name]) for name in names),
            *graph.node,
        ]
        del graph.node[:]
        graph.node.extend(nodes)
        self._drop_inputs(names)

    def convertAllFixedPointInitializersToConstants(self) -> None:
        """Replace every integer and boolean initializer by a Constant node."""
        tensors = self._model.graph.initializer
        self.convertInitializersToConstants([t.name for t in tensors if host_dtype(t.data_type).kind in "iub"])

    def removeUnusedInputs(self) -> None:
        """Drop the inputs and initializers that no node reads and that are not outputs."""
        graph = self._model.graph
        used = {value.name for value in graph.output}.union(*map(used_names, graph.node))
        self._drop_inputs({x.name for x in (*graph.input, *graph.initializer)} - used)

    def prepareNodesForTraining(self) -> None:
        """Make each BatchNormalization use the statistics of its batch, and update its running ones.

        Those that PyTorch's exporter has noted down are left alone: a training session follows their modules' modes.
        """
        has_flag = opsets_of(self._model).get(ONNX, 0) >= 14
        statistics = ["running_mean", "running_var", *([] if has_flag else ["saved_mean", "saved_var"])]
        for node in model_nodes(self._model):
            if node.op_type == "BatchNormalization" and len(node.output) == 1 and not call_of(node)[0]:
                node.output.extend(f"{node.output[0]}/{name}" for name in statistics)
                remove_named(node.attribute, {"training_mode", "is_test"})
                if has_flag and not node.domain:
                    node.attribute.append(onnx.helper.make_attribute("training_mode", 1))

    def saveInitializersExternally(self, ids: Sequence[str], filename: str | os.PathLike[str]) -> None:
        """Move these initializers' data out of the model, to the end of a file that the model then refers to."""
        save_initializers(self._model, strings(ids), filename)

    def _drop_inputs(self, names: Collection[str]) -> None:
        remove_named(self._model.graph.input, names)
        remove_named(self._model.graph.initializer, names)
