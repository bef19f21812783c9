"""Named tensors in any format: poprep's own, safetensors, NumPy's .npz and ONNX initializers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ipusim.errors import popart_exception
from poprep.files import FileName, local_path
from poprep.storage import background, checkpoint_file
from poprep.storage.checkpoint_file import CheckpointFile, SavedTensor
from poprep.storage.container import Container, Kind, dataset_path
from poprep.storage.metadata import EncodedMetadata
from poprep.storage.npz_file import NpzFile
from poprep.storage.npz_file import write_as_npz as write_as_npz
from poprep.storage.safetensors_file import INDEX_SUFFIX, SafetensorsFile
from poprep.storage.source import Listed, MappingSource, Source, role_by_name, tensor_in

Tensors = Mapping[str, np.ndarray]
Format = Literal["checkpoint", "safetensors", "npz", "onnx"]

_FORMATS: dict[str, Format] = {
    ".safetensors": "safetensors",
    INDEX_SUFFIX: "safetensors",
    ".npz": "npz",
    ".onnx": "onnx",
}
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LFS_SIGNATURE = b"version https://git-lfs"


def format_of(path: Path) -> Format:
    """Return the format that a file's suffix stands for. Any suffix but the other formats' is a checkpoint's."""
    return next((name for suffix, name in _FORMATS.items() if path.name.lower().endswith(suffix)), "checkpoint")


def suffix_warnings(path: FileName) -> list[str]:
    """Return a warning if a checkpoint's name would make other programs take it for another format."""
    if (format := format_of(local_path(path))) == "checkpoint":
        return []
    return [
        f"'{os.fsdecode(path)}' is written as a poprep checkpoint, although its name says {format}. End the name in "
        ".h5, and make other formats from that file with `poprep convert`."
    ]


def open_tensors(source: FileName | Mapping[str, Any], kind: Kind | None = None) -> Source:
    """Open a file of any format, or a mapping. Unless `kind` is given, an executable's variables will do too."""
    if isinstance(source, Mapping):
        return MappingSource(source)
    path = local_path(source)
    start = _first_bytes(path)
    # `save_checkpoint` takes any name, so its files are known by their contents.
    format = "checkpoint" if start.startswith(_HDF5_SIGNATURE) else format_of(path)
    if start.startswith(_LFS_SIGNATURE):
        raise popart_exception(f"'{path}' is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
    if format == "checkpoint" and path.suffix.lower() in (".pt", ".pth", ".bin") and start.startswith((b"PK", b"\x80")):
        raise popart_exception(
            f"'{path}' is a PyTorch pickle, which poprep does not open. Pass torch.load(path, weights_only=True) to "
            "poprep.load_checkpoint or poprep.write_checkpoint."
        )
    if format == "onnx":
        from poprep.storage.onnx_file import OnnxFile  # Importing ONNX takes time, which other formats do without.

        return OnnxFile(path)
    if format != "checkpoint":
        return NpzFile(path) if format == "npz" else SafetensorsFile(path)
    container = Container(path, kind)
    return CheckpointFile(container) if container.manifest["kind"] == "checkpoint" else ExecutableVariables(container)


def write_checkpoint(path: FileName, tensors: Mapping[str, Any], metadata: Any = None) -> None:
    """Write a checkpoint of arrays or torch tensors by name. It needs no session and no MPI.

    Each tensor is asked for once, and let go of before the next, so a mapping that reads on demand can be larger than
    memory. A tensor for several replica groups has a first axis for them. If `tensors` is what `read_checkpoint`
    returned, roles, groups and each replica's values are kept too. `path` is replaced only once the new file is whole.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a mapping from name to array, not {type(tensors).__name__}.")

    def saved(name: str) -> SavedTensor:
        if not isinstance(tensors, Source):
            value = tensor_in(tensors, name)
            return SavedTensor(name, role_by_name(name), value)
        x = tensors.listed[name]
        return SavedTensor(name, x.role, tensors[name], x.grouping, tensors.per_replica(name), x.optimizer, x.frozen)

    background.join()  # An earlier save of this path must not finish last.
    replicas = tensors.replicas if isinstance(tensors, Source) else None
    checkpoint_file.write_checkpoint(path, map(saved, tensors), EncodedMetadata(metadata), replicas)
    for message in suffix_warnings(path):
        background.warn(message)


def write_as_checkpoint(path: Path, tensors: Tensors) -> None:
    """Write a checkpoint, with the metadata of the file that `tensors` come from."""
    write_checkpoint(path, tensors, tensors.metadata if isinstance(tensors, Source) else None)


def write_as_onnx(path: Path, tensors: Tensors, template: Path | None) -> None:
    """Write an ONNX file: the model `template` with these tensors, or else only initializers."""
    from poprep.storage import onnx_file

    onnx_file.write_as_onnx(path, tensors, template)


class ExecutableVariables(Source):
    """The variables that were saved with an executable."""

    def __init__(self, container: Container) -> None:
        self.container, self.label = container, f"'{container.path}'"
        with container.parsing():
            self.listed = {
                name: Listed(role_by_name(name), container.datasets[dataset_path("variables", name)])
                for name in container.manifest["variables"]
            }

    def read(self, name: str) -> np.ndarray:
        """Return a new array. If it fails its checksum, raise `DamagedFileError`."""
        return self.container.read(dataset_path("variables", name))

    def close(self) -> None:
        """Close the file."""
        self.container.close()


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(len(_LFS_SIGNATURE))
    except OSError as error:
        remedy = " Name a file in it." if isinstance(error, IsADirectoryError) else ""
        raise popart_exception(f"Cannot open '{path}': {error.strerror}.{remedy}") from None
