"""The initializers of an ONNX model, as named tensors."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from ipusim.errors import popart_exception
from poprep.checkpoints.source import Listed, Source, role_by_name
from poprep.files.container import Stored, stamp_of
from poprep.files.dtypes import as_array
from poprep.onnx.external import is_external
from poprep.onnx.files import read_apart, read_model
from poprep.onnx.model import _slice_bounds
from poprep.onnx.tensors import device_dtype, from_array, host_dtype, narrowed, to_array
from poprep.onnx.writing import write_model


class OnnxFile(Source):
    """A model's initializers, in the types that they have on a device. The format has no checksums."""

    def __init__(self, path: Path) -> None:
        self.label, self.stamp = f"'{path}'", stamp_of(path)
        model, self._held = read_apart(path, lazily=True)  # The model's tensors refer to these arrays.
        self._tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self._bounds = _slice_bounds(model.graph)
        self.listed = {
            name: Listed(role_by_name(name), Stored(tuple(x.dims), device_dtype(host_dtype(x.data_type))))
            for name, x in self._tensors.items()
        }

    def read(self, name: str) -> np.ndarray:
        """Return an initializer. One in a data file is read only now."""
        return as_array(narrowed(to_array(self._tensors[name]), name, name in self._bounds), f"the tensor {name!r}")

    def scan(self, share: int, shares: int) -> list[int]:
        """Decode the initializers in the model itself, so that a faulty one is found before anything is loaded."""
        for name, tensor in list(self._tensors.items())[share::shares]:
            if not is_external(tensor) or self.listed[name].stored.dtype != host_dtype(tensor.data_type):
                self.read(name)
        return []


def write_as_onnx(path: Path, tensors: Mapping[str, np.ndarray], template: Path | None) -> None:
    """Like `modelToHost`, put weights and optimizer state in the model `template`; or all tensors in an empty one."""
    model = read_model(template) if template else onnx.helper.make_model(onnx.GraphProto(name="tensors"))
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    differences = []
    for name, value in tensors.items():
        if tensor := initializers.get(name):
            dtype = host_dtype(tensor.data_type)
            if value.shape == tuple(tensor.dims) and device_dtype(value.dtype) == device_dtype(dtype):
                tensor.CopyFrom(from_array(value.astype(dtype, copy=False), name))
            else:
                ours, theirs = f"{value.dtype}{list(value.shape)}", f"{dtype}{list(tensor.dims)}"
                differences.append(f"{name!r} is {ours}, but {theirs} in the model")
        elif not template or role_by_name(name) in ("optimizer_state", "loss_scale"):
            model.graph.initializer.append(from_array(value, name))
        elif role_by_name(name) == "weight":
            differences.append(f"{name!r} is not an initializer of the model")
    if differences:
        listing = "".join(f"\n  {difference}" for difference in differences)
        raise popart_exception(
            f"The tensors do not fit '{template}':{listing}\nName the model that was trained, or adapt the tensors "
            "with --rename and --cast."
        )
    with suppress(OSError):  # Writing says what is wrong.
        path.parent.mkdir(parents=True, exist_ok=True)
    write_model(model, path)
