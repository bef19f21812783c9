"""Which file a path stands for, and what format that has."""

from __future__ import annotations

import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ipusim.errors import popart_exception
from poprep.checkpoints import background
from poprep.checkpoints.folder import Health, numbered_files
from poprep.checkpoints.formats.safetensors_file import INDEX_SUFFIX
from poprep.checkpoints.formats.shard_index import INDEX_NAME
from poprep.files.atomic import FileName, local_path
from poprep.files.formats import format_in

Format = Literal["checkpoint", "safetensors", "npz", "onnx", "torch", "torch.distributed.checkpoint"]

TORCH_SUFFIXES = (".pt", ".pth")

_BY_SUFFIX: dict[str, Format] = {
    ".safetensors": "safetensors",
    INDEX_SUFFIX: "safetensors",
    ".npz": "npz",
    ".onnx": "onnx",
}
_BY_CONTENTS: dict[str, Format] = {
    "HDF5": "checkpoint",
    "safetensors": "safetensors",
    "npz": "npz",
    "ONNX": "onnx",
    "PyTorch": "torch",
}
_ARCHIVES = {
    "TorchScript": r"[^/]*/constants\.pkl",
    "torch.export": r"([^/]*/)?(archive_format|serialized_exported_program\.json)",
    "PyTorch": r"[^/]*/data\.pkl",
    "Keras": r"model\.weights\.h5",
    "npz": r".*\.npy",
}
"""Each kind of zip file, by a member that it has."""
_WITHOUT_SIGNATURE = {".msgpack": "Flax", ".pb": "TensorFlow", ".tar": "tar"}
_DISTRIBUTED_LISTING = ".metadata"
_USUAL_NAMES = (
    *(_DISTRIBUTED_LISTING, "model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_MODEL_FILE = re.compile(r"(?!\.|training_args|.*-\d{5}-of-\d{5}).*\.(safetensors|pt|pth|bin|ckpt|h5|npz|onnx)")


def format_of(path: Path) -> Format:
    """Return the format that a save to this name has. Any suffix but the other formats' is a checkpoint's."""
    return next((name for suffix, name in _BY_SUFFIX.items() if path.name.lower().endswith(suffix)), "checkpoint")


def stored_format(path: Path) -> Format:
    """Return the format of an existing file, by its contents or else its suffix. One that is not read here raises."""
    try:
        found = format_in(path) or _WITHOUT_SIGNATURE.get(path.suffix.lower())
    except OSError as error:
        raise popart_exception(f"Cannot open '{path}': {error.strerror}.") from None
    if found == "Git LFS":
        raise popart_exception(f"'{path}' is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
    if found in (None, "JSON") and (index := INDEX_NAME.fullmatch(path.name)):
        return "torch" if index["format"].lower() == "bin" else "safetensors"
    if found in (None, "pickle") and path.name == _DISTRIBUTED_LISTING:
        return "torch.distributed.checkpoint"
    if found is None:
        return format_of(path)
    if (found := _archive_kind(path) if found == "zip" else found) not in _BY_CONTENTS:
        raise popart_exception(
            f"'{path}' is a {found} file, but poprep reads checkpoints, and safetensors, torch.save, .npz and ONNX "
            "files. Read it with its own library, and pass a mapping from name to array."
        )
    return _BY_CONTENTS[found]


def located(given: FileName) -> Path:
    """Return the file to read: `given` itself, a manager's latest sound and finite step, or a folder's model."""
    if not (folder := local_path(given)).is_dir():
        return folder
    if steps := numbered_files(folder):
        if not (latest := Health(steps).latest_finite()):
            raise popart_exception(
                f"No checkpoint in '{folder}' is sound and finite. To read one all the same, name its file, such as "
                f"'{steps[-1][1]}'."
            )
        if latest != steps[-1]:
            background.warn(f"Took step {latest[0]} of '{folder}', because later files are damaged or not finite.")
        return latest[1]
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    models = [name for name in names if _MODEL_FILE.fullmatch(name) or INDEX_NAME.fullmatch(name)]
    if any(name.endswith("config.json") for name in names):  # Hugging Face's folders hold one model in many formats.
        models = [name for name in models if ".safetensors" in name] or models
    if len(models := [name for name in _USUAL_NAMES if name in names][:1] or models) == 1:
        return folder / models[0]
    found = f"several models: {', '.join(models)}" if models else "no checkpoint or model that poprep reads"
    others = f" Its files include {', '.join(names[:5])}." if names and not models else ""
    raise popart_exception(f"The folder '{folder}' has {found}.{others} Name a file, or another folder.")


def _archive_kind(path: Path) -> str:
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # The format's own reader words any damage.
        names = archive.namelist()
        kinds = (kind for kind, member in _ARCHIVES.items() if any(re.fullmatch(member, name) for name in names))
        return next(kinds, "zip" if names and format_of(path) != "npz" else "npz")
    with path.open("rb") as stream:
        return "PyTorch" if b"/data.pkl" in stream.read(300) else "npz"
