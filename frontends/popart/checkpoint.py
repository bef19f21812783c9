"""A session's ONNX model as a checkpoint: reading its initializers, and saving it with new ones."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from poprep.files import replacing

ModelSource = bytes | str | os.PathLike[str]


class Checkpoint:
    def __init__(self, source: ModelSource) -> None:
        self.proto = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
        self.folder = Path.cwd() if isinstance(source, bytes) else Path(source).absolute().parent

    def initializers(self) -> dict[str, np.ndarray]:
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in self.proto.graph.initializer}

    def save(self, path: str | os.PathLike[str], values: Mapping[str, np.ndarray]) -> None:
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        for name, value in values.items():
            (tensors.get(name) or model.graph.initializer.add()).CopyFrom(numpy_helper.from_array(value, name))
        with replacing(path) as temporary:
            temporary.write_bytes(model.SerializeToString())
