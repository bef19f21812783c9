"""A session's ONNX model as a checkpoint: reading its initializers, and saving it with new ones."""

from __future__ import annotations

import os
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from ipusim.errors import popart_runtime_error
from poprep.files import replacing
from poprep.onnx import external
from poprep.onnx.files import BUILDER, ModelSource, read_model, write_model
from poprep.onnx.structure import all_graphs
from poprep.onnx.tensors import as_popart_saves, from_array, host_dtype, to_array


class Checkpoint:
    def __init__(self, source: ModelSource) -> None:
        self.proto = read_model(source)

    def initializers(self) -> dict[str, np.ndarray]:
        return {tensor.name: to_array(tensor) for tensor in self.proto.graph.initializer}

    def save(self, path: str | os.PathLike[str], values: Mapping[str, np.ndarray]) -> None:
        """Write the model with these initializers. One that is stored externally keeps its place in its data file."""
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        tensors = _initializers(model)
        for stored in filter(external.is_external, tensors.values()):
            if not os.path.isfile(file := external.location(stored)[0]):
                raise popart_runtime_error(
                    f"Unrecognised file name '{file}': the data of '{stored.name}' is no longer there, as seen from "
                    f"{Path.cwd()}. To save it elsewhere, call updateExternallySavedTensorLocations."
                )
        encode = as_popart_saves if model.producer_name == BUILDER else from_array
        patches: defaultdict[str, dict[int, np.ndarray]] = defaultdict(dict)
        for name, value in values.items():
            tensor = tensors.get(name)
            if tensor is None:
                model.graph.initializer.append(encode(value, name))
                continue
            value = value.astype(host_dtype(tensor.data_type), copy=False)  # Integers are widened to 64 bits again.
            if external.is_external(tensor):
                file, offset = external.location(tensor)
                patches[os.path.realpath(file)][offset] = value
            else:
                tensor.CopyFrom(encode(value.reshape(tensor.dims), name))
        write_model(model, path)  # First, so that a path that cannot be written leaves the data files alone.
        for file, by_offset in patches.items():
            with replacing(file) as temporary, shutil.copyfile(file, temporary).open("r+b") as stream:
                for offset, value in by_offset.items():
                    stream.seek(offset)
                    stream.write(value.tobytes())

    def append_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Store each external weight's new optimizer state at the end of that weight's data file."""
        tensors = _initializers(self.proto)
        for name in sorted(state):
            weight = tensors.get(name.partition("___")[2].removesuffix("_nesterovGrad"))
            if name not in tensors and weight is not None and external.is_external(weight):
                self.proto.graph.initializer.append(from_array(state[name], name))
                external.save_initializers(self.proto, [name], external.location(weight)[0])

    def move_data(self, source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
        """Copy a data file, and refer to the copy from now on."""
        call = f"Updating externally saved tensor location from file '{source}' to file '{target}'"
        if os.path.exists(target):
            raise popart_runtime_error(f"{call}, but file '{target}' already exists")
        if not os.path.exists(source):
            raise popart_runtime_error(f"{call}, but file '{source}' does not exist")
        entries = [
            entry
            for tensor in _initializers(self.proto).values()
            for entry in tensor.external_data
            if entry.key == "location" and os.path.realpath(entry.value) == os.path.realpath(source)
        ]
        if not entries:
            raise popart_runtime_error(f"No ONNX model initializers have external location set to '{source}'")
        with replacing(target) as temporary:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, temporary)
        for entry in entries:
            entry.value = os.fspath(target)


def _initializers(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    graphs = reversed(all_graphs(model.graph))  # The main graph's names win.
    return {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
