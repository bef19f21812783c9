"""Named tensors in any format that the command line takes: poprep's own, NumPy's .npz and ONNX initializers."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from ipusim.errors import popart_exception
from ipusim.state import Role
from ipusim.types import FLOAT8_143, FLOAT8_152
from poprep.files import replacing
from poprep.onnx.files import read_model, write_model
from poprep.onnx.model import initial_values
from poprep.onnx.tensors import device_dtype, from_array, host_dtype
from poprep.storage.checkpoint_file import STATE_NAME, CheckpointFile, EncodedMetadata, SavedTensor, write_checkpoint
from poprep.storage.container import Container, dataset_path
from poprep.training.seeds import ROUNDING_STATE_NAME, SEED_NAME

Tensors = Mapping[str, np.ndarray]

_ROLES: dict[str, Role] = {
    SEED_NAME: "seed",
    ROUNDING_STATE_NAME: "rng_state",
    "lossScaleUpdateFactor": "loss_scale",
    "Histogram_counter": "loss_scale",
}
# NumPy's files cannot name float8, so they get the structured dtypes that PopXL uses on the host.
_IN_NPZ = {FLOAT8_143: np.dtype([("float8_143", "u1")]), FLOAT8_152: np.dtype([("float8_152", "u1")])}
_FROM_NPZ = {structured: dtype for dtype, structured in _IN_NPZ.items()}


class _Lazy(Mapping[str, np.ndarray]):
    def __init__(self, names: Collection[str], read: Callable[[str], np.ndarray]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@contextmanager
def open_tensors(path: Path) -> Iterator[Tensors]:
    """The suffix tells the format. Anything but .npz and .onnx is a checkpoint, or an executable's variables."""
    if path.suffix.lower() == ".onnx":
        yield initial_values(read_model(path))
    elif path.suffix.lower() == ".npz":
        with _npz_errors(path):
            archive = zipfile.ZipFile(path)
        with archive:
            names = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
            yield _Lazy(names, lambda name: _read_npy(path, archive, name))
    else:
        with Container(path) as container:
            if container.manifest["kind"] == "checkpoint":
                yield CheckpointFile(container)
            else:
                yield _Lazy(
                    container.manifest["variables"], lambda name: container.read(dataset_path("variables", name))
                )


def write_as_checkpoint(path: Path, tensors: Tensors) -> None:
    if isinstance(file := tensors, CheckpointFile):
        saved = (SavedTensor(n, x.role, file[n], x.grouping, file.per_replica(n)) for n, x in file.listed.items())
        write_checkpoint(path, saved, EncodedMetadata(file.metadata), file.replicas)
    else:
        write_checkpoint(path, (SavedTensor(n, _role(n), tensors[n]) for n in tensors), EncodedMetadata(None))


def write_as_npz(path: Path, tensors: Tensors) -> None:
    """`np.savez` would need all the arrays at once, and could not take the name "file"."""
    if unfit := [name for name in tensors if "\0" in name]:
        raise popart_exception(f"An .npz file cannot hold the name {unfit[0]!r}. Convert to ONNX instead.")
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.view(_IN_NPZ.get(array.dtype, array.dtype)), allow_pickle=False)


def write_as_onnx(path: Path, tensors: Tensors, template: Path | None) -> None:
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
        elif not template or _role(name) in ("optimizer_state", "loss_scale"):
            model.graph.initializer.append(from_array(value, name))
        elif _role(name) == "weight":
            differences.append(f"{name!r} is not an initializer of the model")
    if differences:
        listing = "".join(f"\n  {difference}" for difference in differences)
        raise popart_exception(f"The tensors do not fit '{template}':{listing}\nName the model that was trained.")
    write_model(model, path)


def _role(name: str) -> Role:
    return _ROLES.get(name, "optimizer_state" if STATE_NAME.fullmatch(name) else "weight")


def _read_npy(path: Path, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with _npz_errors(path), archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
    if array.dtype in _FROM_NPZ:
        return array.view(_FROM_NPZ[array.dtype])
    return array.astype(array.dtype.newbyteorder("="), copy=False)


@contextmanager
def _npz_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise popart_exception(f"Cannot read '{path}' as an .npz file of plain arrays: {cause}.") from None
