"""A session's ONNX model as a checkpoint: reading its initializers, and saving it with new ones."""

from __future__ import annotations

import copy
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from ipusim.errors import popart_runtime_error
from poprep.compiler import reserved
from poprep.files.atomic import replacing, writable_path
from poprep.files.sets import replacing_set
from poprep.host.weightless import is_weightless
from poprep.onnx import external
from poprep.onnx.files import ModelSource, read_apart
from poprep.onnx.structure import all_graphs
from poprep.onnx.tensors import data_size, element_type, host_dtype, raw_bytes, to_array
from poprep.onnx.writing import save_initializers, write_model


class Checkpoint:
    """A session's model. `proto` holds no large data: that is in one read-only array for each initializer."""

    def __init__(self, source: ModelSource) -> None:
        self.proto, self._arrays = read_apart(source)

    def initializers(self) -> dict[str, np.ndarray]:
        """Each initializer's value in the model's own type. Do not write to the arrays."""
        return {tensor.name: to_array(tensor) for tensor in self.proto.graph.initializer}

    def release(self, names: Iterable[str]) -> None:
        """Stop keeping these initializers' first values alive. `save` must be given their values from now on."""
        for name in names:
            self._arrays.pop(name, None)

    def save(self, path: str | os.PathLike[str], values: Mapping[str, np.ndarray]) -> None:
        """Write the model with these initializers. One that is stored externally keeps its place in its data file.

        After a kill, the model and its data files are all old or all new.
        """
        patches: defaultdict[Path, list[onnx.TensorProto]] = defaultdict(list)
        spellings: dict[str, Path] = {}
        real_path = cache(os.path.realpath)  # Thousands of tensors may name one file.
        for tensor in filter(external.is_updated_in_place, _initializers(self.proto).values()):
            if not os.path.isfile(name := external.location(tensor)[0]):
                raise popart_runtime_error(
                    f"Unrecognised file name '{name}': the data of '{tensor.name}' is no longer there, as seen from "
                    f"{Path.cwd()}. To save it elsewhere, call updateExternallySavedTensorLocations."
                )
            if tensor.name in values:
                patches[spellings.setdefault(real_path(name), Path(name))].append(tensor)
            else:
                external.check_present(tensor, data_size(tensor))
        if not patches:
            write_model(self.proto, path, values)
            return

        def write_head(places: Mapping[Path, Path]) -> None:
            model = copy.deepcopy(self.proto)
            for tensor in filter(external.is_updated_in_place, _initializers(model).values()):
                name, offset = external.location(tensor)
                if (file := spellings.get(real_path(name))) and places[file] != file:
                    external.point_to(tensor, str(places[file]), offset, data_size(tensor))
            write_model(model, path, values, is_final=all(file == place for file, place in places.items()))

        head = writable_path(path)
        with replacing_set(head, patches, write_head, like=head) as temporaries:
            for file, tensors in patches.items():
                with shutil.copyfile(file, temporaries[file]).open("r+b") as stream:
                    for tensor in tensors:
                        stream.seek(external.location(tensor)[1])
                        stream.write(raw_bytes(values[tensor.name].astype(host_dtype(tensor.data_type), copy=False)))

    def append_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Store each external weight's new optimizer state at the end of that weight's data file."""
        if is_weightless():  # A report must leave the user's files alone.
            return
        tensors = _initializers(self.proto)
        by_file: defaultdict[str, dict[str, np.ndarray]] = defaultdict(dict)  # It keeps the held views alive.
        for name in sorted(state):
            weight = tensors.get(name.partition(reserved.SEPARATOR)[2])
            if name not in tensors and weight is not None and external.is_updated_in_place(weight):
                value = by_file[external.location(weight)[0]][name] = state[name].view()
                tensor = self.proto.graph.initializer.add(
                    name=name, dims=value.shape, data_type=element_type(value.dtype)
                )
                external.hold(tensor, value)
        for file, names in by_file.items():
            save_initializers(self.proto, names, file)

    def move_data(self, source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
        """Copy a data file, and refer to the copy from now on."""
        call = f"Updating externally saved tensor location from file '{source}' to file '{target}'"
        source, target = os.path.expanduser(source), os.path.expanduser(target)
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
        with replacing(target, make_folders=True, like=Path(source)) as temporary:
            shutil.copyfile(source, temporary)
        for entry in entries:
            entry.value = os.fspath(target)


def _initializers(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    graphs = reversed(all_graphs(model.graph))  # The main graph's names win.
    return {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
