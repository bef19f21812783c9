"""Choosing, renaming and writing tensors, as several subcommands do it."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from ipusim.errors import popart_exception
from poprep.checkpoints import interchange
from poprep.checkpoints.formats.npz_file import write_as_npz
from poprep.checkpoints.formats.safetensors_file import files_replaced_by, write_as_safetensors
from poprep.checkpoints.formats.torch_file import write_as_torch
from poprep.checkpoints.locating import TORCH_SUFFIXES, Format, format_of
from poprep.checkpoints.selection import Choice, selected
from poprep.checkpoints.source import Source
from poprep.files.atomic import writable_path

_OTHER_FORMATS = re.compile(
    r"\.(pt2|pte|bin|pkl|pickle|joblib|npy|gguf|ggml|msgpack|pb|keras|tflite|mlmodel|pdparams|ort|popef|"
    r"safetensor|sft|mat|zarr|json|ya?ml|txt|csv|parquet|zip|tar|gz|tgz|bz2|xz|zst)"
)


def add_selection(parser: argparse.ArgumentParser, whose: str) -> None:
    """Declare --only and --rename."""
    parser.add_argument(
        "--only",
        action="append",
        metavar="WHAT",
        help="keep only 'weights', or the new names that match a pattern such as 'encoder.*'; may be repeated",
    )
    parser.add_argument(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help=f"rename a tensor of {whose}, or many with a * on both sides, or drop it if NEW is empty; may be repeated",
    )


def chosen_names(source: Source, arguments: argparse.Namespace) -> dict[str, str]:
    """Apply --rename and --only: map each new name to the source's."""
    rename: dict[str, str | None] = {}
    for rule in arguments.rename:
        old, equals, new = rule.rpartition("=")
        if not equals:
            raise popart_exception(f"--rename takes OLD=NEW, with as many * on each side, or OLD= alone; not {rule!r}.")
        rename.setdefault(old, new or None)
    return selected(source, rename, Choice(arguments.only))


def target_format(target: Path) -> Format:
    """Return the format that a target's name asks for. One that is not written here raises."""
    format, suffix = format_of(writable_path(target)), target.suffix.lower()
    if format == "checkpoint" and _OTHER_FORMATS.fullmatch(suffix):
        raise popart_exception(
            f"'{target}' names the format {target.suffix}, which poprep does not write. End the name in .h5, "
            ".safetensors, .safetensors.index.json, .pt, .npz or .onnx."
        )
    return "torch" if suffix in TORCH_SUFFIXES else format


def write(target: Path, tensors: Source, force: bool, model: Path | None = None) -> None:
    """Write a file in the format that its name asks for, and say what that has no place for."""
    format = target_format(target)
    if not force and (taken := files_replaced_by(target)):
        raise popart_exception(f"'{taken[0]}' exists. Choose another name, or pass --force to replace it.")
    lost = interchange.left_behind(tensors, format)
    if format == "safetensors":
        write_as_safetensors(target, tensors, force=force)
    elif format == "npz":
        write_as_npz(target, tensors)
    elif format == "onnx":
        from poprep.checkpoints.formats.onnx_file import write_as_onnx  # Importing ONNX takes time.

        write_as_onnx(target, tensors, model)
    elif format == "torch":
        lost += write_as_torch(target, tensors)
    else:
        interchange.write_checkpoint(target, tensors, tensors.metadata)
    if lost:
        print(f"A .{'pt' if format == 'torch' else format} file has no place for {', '.join(lost)}.", file=sys.stderr)
