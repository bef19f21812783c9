"""Named tensors in any format: poprep's own, safetensors, PyTorch's, NumPy's .npz and ONNX initializers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints import background
from poprep.checkpoints.checkpoint_file import CheckpointFile, CheckpointWriter, open_checkpoint, writing_checkpoint
from poprep.checkpoints.formats.npz_file import NpzFile, write_as_npz
from poprep.checkpoints.formats.safetensors_file import (
    SafetensorsFile,
    fits_in_header,
    write_as_safetensors,
)
from poprep.checkpoints.formats.torch_file import open_torch_file
from poprep.checkpoints.locating import Format, format_of, located, stored_format
from poprep.checkpoints.metadata import EncodedMetadata
from poprep.checkpoints.source import Listed, MappingSource, Source, listing_of, role_by_name, tensor_in, tied_names
from poprep.files.atomic import FileName, local_path, scratch_beside
from poprep.files.container import Container, Kind, dataset_path
from poprep.files.dtypes import import_torch


def read_checkpoint(path: FileName) -> Source:
    """Return a mapping from name to array that reads each one on demand. It needs no session and no MPI.

    `path` is any file or folder that `load_checkpoint` takes. The mapping also has `.metadata` and
    `.per_replica(name)`. A damaged file raises `DamagedFileError`: now if its structure is affected, and otherwise
    when the affected tensor is read.
    """
    background.join()  # The file may be the one that is being written.
    return open_tensors(local_path(path), "checkpoint")


def open_tensors(source: FileName | Mapping[str, Any], kind: Kind | None = None) -> Source:
    """Open a file of any format, a folder or a mapping. Without `kind`, an executable's variables will do too."""
    if isinstance(source, Mapping):
        return MappingSource(source)
    format = stored_format(path := located(source))
    # Importing ONNX or PyTorch takes time, which other formats do without.
    if format == "onnx":
        from poprep.checkpoints.formats.onnx_file import OnnxFile

        return OnnxFile(path)
    if format == "torch.distributed.checkpoint":
        import_torch()
        from poprep.checkpoints.formats.torch_folder import open_torch_folder

        return open_torch_folder(path)
    if format == "torch":
        return open_torch_file(path)
    if format != "checkpoint":
        return NpzFile(path) if format == "npz" else SafetensorsFile(path)
    container = Container(path, kind)
    if container.manifest["kind"] == "trace":
        container.close()
        raise popart_exception(
            f"'{path}' is a trace, not a checkpoint. Use poprep.load_trace, or `poprep diff` on two."
        )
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
    lost = [f"the other replicas' values of {name!r}" for name, x in tensors.listed.items() if x.per_replica]
    if format == "torch":  # Its writer finds out the rest.
        return lost
    if format != "safetensors" and tensors.metadata is not None:
        lost.append("the metadata")
    if format != "safetensors" and any(listed.optimizer for listed in tensors.listed.values()):
        lost.append("the optimizer's kind and scale")
    if format != "safetensors" or not fits_in_header(tensors.extras):
        lost += [f"the extra {name!r}" for name in tensors.extras.names]
    return lost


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
