"""Named tensors in any format: poprep's own, safetensors, NumPy's .npz and ONNX initializers."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints import background
from poprep.checkpoints.checkpoint_file import CheckpointFile, CheckpointWriter, open_checkpoint, writing_checkpoint
from poprep.checkpoints.formats.npz_file import NpzFile
from poprep.checkpoints.formats.npz_file import write_as_npz as write_as_npz
from poprep.checkpoints.formats.safetensors_file import (
    INDEX_SUFFIX,
    SafetensorsFile,
    fits_in_header,
    write_as_safetensors,
)
from poprep.checkpoints.metadata import EncodedMetadata
from poprep.checkpoints.source import Listed, MappingSource, Source, listing_of, role_by_name, tensor_in, tied_names
from poprep.files.atomic import FileName, local_path, scratch_beside
from poprep.files.container import Container, Kind, dataset_path
from poprep.files.formats import format_in

Tensors = Mapping[str, np.ndarray]
Format = Literal["checkpoint", "safetensors", "npz", "onnx"]

_FORMATS: dict[str, Format] = {
    ".safetensors": "safetensors",
    INDEX_SUFFIX: "safetensors",
    ".npz": "npz",
    ".onnx": "onnx",
}
_BY_CONTENTS: dict[str, Format] = {"HDF5": "checkpoint", "safetensors": "safetensors", "zip": "npz", "ONNX": "onnx"}


def format_of(path: Path) -> Format:
    """Return the format that a file's suffix stands for. Any suffix but the other formats' is a checkpoint's."""
    return next((name for suffix, name in _FORMATS.items() if path.name.lower().endswith(suffix)), "checkpoint")


def stored_format(path: Path) -> Format:
    """Return the format of an existing file, by its contents or else its suffix. One that is not read here raises."""
    try:
        found = format_in(path)
    except OSError as error:
        remedy = " Name a file in it." if isinstance(error, IsADirectoryError) else ""
        raise popart_exception(f"Cannot open '{path}': {error.strerror}.{remedy}") from None
    if found == "Git LFS":
        raise popart_exception(f"'{path}' is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
    if found == "pickle" or (found == "zip" and _is_from_torch(path)):
        raise popart_exception(
            f"'{path}' is a PyTorch pickle, which poprep does not open. Pass torch.load(path, weights_only=True) to "
            "poprep.load_checkpoint or poprep.write_checkpoint."
        )
    if found is None or (found == "JSON" and path.name.lower().endswith(INDEX_SUFFIX)):
        return format_of(path)
    if found not in _BY_CONTENTS:
        raise popart_exception(
            f"'{path}' is a {found} file, but poprep reads checkpoints, and .safetensors, {INDEX_SUFFIX}, .npz and "
            ".onnx files. Read it with its own library, and pass a mapping from name to array."
        )
    return _BY_CONTENTS[found]


def read_checkpoint(path: FileName) -> Source:
    """Return a mapping from name to array that reads each one on demand. It needs no session and no MPI.

    The file is a checkpoint, or a safetensors, .npz or ONNX file. The mapping also has `.metadata` and
    `.per_replica(name)`. A damaged file raises `DamagedFileError`: now if its structure is affected, and otherwise
    when the affected tensor is read.
    """
    background.join()  # The file may be the one that is being written.
    return open_tensors(local_path(path), "checkpoint")


def open_tensors(source: FileName | Mapping[str, Any], kind: Kind | None = None) -> Source:
    """Open a file of any format, or a mapping. Unless `kind` is given, an executable's variables will do too."""
    if isinstance(source, Mapping):
        return MappingSource(source)
    format = stored_format(path := local_path(source))
    if format == "onnx":
        from poprep.checkpoints.formats.onnx_file import (
            OnnxFile,  # Importing ONNX takes time, which other formats do without.
        )

        return OnnxFile(path)
    if format != "checkpoint":
        return NpzFile(path) if format == "npz" else SafetensorsFile(path)
    container = Container(path, kind)
    return CheckpointFile(container) if container.manifest["kind"] == "checkpoint" else ExecutableVariables(container)


def write_checkpoint(path: FileName, tensors: Mapping[str, Any], metadata: Any = None) -> None:
    """Write a checkpoint of arrays or torch tensors by name. It needs no session and no MPI.

    Each tensor is asked for once, and let go of before the next, so a mapping that reads on demand can be larger than
    memory. A tensor for several replica groups has a first axis for them. If `tensors` is what `read_checkpoint`
    returned, roles, groups, extras and each replica's values are kept too. `path` is replaced only once the new file
    is whole. A name that ends in .safetensors, .safetensors.index.json or .npz chooses that format.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a mapping from name to array, not {type(tensors).__name__}.")
    background.join()  # An earlier save of this path must not finish last.
    replicas = tensors.replicas if isinstance(tensors, Source) else None
    with writing_as_named(path, EncodedMetadata(metadata), replicas) as checkpoint:
        if isinstance(tensors, Source):
            checkpoint.facts = {"only": tensors.only, "has_whole_model": tensors.has_whole_model or None}
            checkpoint.add_extras(tensors.extras)
            for name, others in tied_names(tensors.listed).items():
                checkpoint.add(name, tensors.listed[name], tensors[name], tensors.per_replica(name))
                checkpoint.listed |= {other: tensors.listed[other] for other in others}
            return
        for name in tensors:
            checkpoint.add(name, listing_of(name, value := tensor_in(tensors, name)), value)
            del value


@contextmanager
def writing_as_named(path: FileName, metadata: EncodedMetadata, replicas: int | None) -> Iterator[CheckpointWriter]:
    """Like `writing_checkpoint`, but in the format that the name says. If that would lose a part, it raises."""
    target = local_path(path)
    if (format := format_of(target)) == "checkpoint":
        with writing_checkpoint(path, metadata, replicas) as checkpoint:
            yield checkpoint
        return
    if format == "onnx":
        raise popart_exception(
            f"'{target}' names an ONNX model, but a checkpoint has no graph. End the name in .h5 or .safetensors, or "
            "write the model with session.modelToHost."
        )
    with scratch_beside(path) as scratch:
        with writing_checkpoint(scratch, metadata, replicas) as checkpoint:
            yield checkpoint
        with open_checkpoint(scratch) as file:
            if lost := left_behind(file, format):
                raise popart_exception(
                    f"'{target}' was not written, because a .{format} file has no place for {', '.join(lost)}. End the "
                    "name in .h5. `poprep convert` can then export the rest."
                )
            (write_as_npz if format == "npz" else write_as_safetensors)(target, file)


def left_behind(tensors: Source, format: Format) -> list[str]:
    """Name what a file of this format cannot hold of `tensors`."""
    if format == "checkpoint":
        return []
    lost = []
    if format != "safetensors" and tensors.metadata is not None:
        lost.append("the metadata")
    if format != "safetensors" and any(listed.optimizer for listed in tensors.listed.values()):
        lost.append("the optimizer's kind and scale")
    if format != "safetensors" or not fits_in_header(tensors.extras):
        lost += [f"the extra {name!r}" for name in tensors.extras.names]
    return lost + [f"the other replicas' values of {name!r}" for name, x in tensors.listed.items() if x.per_replica]


def write_as_checkpoint(path: Path, tensors: Tensors) -> None:
    """Write a checkpoint, with the metadata of the file that `tensors` come from."""
    write_checkpoint(path, tensors, tensors.metadata if isinstance(tensors, Source) else None)


def write_as_onnx(path: Path, tensors: Tensors, template: Path | None) -> None:
    """Write an ONNX file: the model `template` with these tensors, or else only initializers."""
    from poprep.checkpoints.formats import onnx_file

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


def _is_from_torch(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # The reader of .npz files words any damage.
        return any(re.fullmatch(r"[^/]*/data\.pkl", name) for name in archive.namelist())
    return path.suffix.lower() in (".pt", ".pth", ".bin")
