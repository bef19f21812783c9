"""Convert between checkpoints, safetensors, .npz files and ONNX initializers.

The suffixes .safetensors, .npz and .onnx choose those formats, and .safetensors.index.json chooses shards with an
index. A name with no suffix, or one such as .h5 or .ckpt, is a checkpoint.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ipusim.errors import popart_exception
from poprep.checkpoints import interchange
from poprep.checkpoints.formats.safetensors_file import files_replaced_by, write_as_safetensors
from poprep.checkpoints.selection import Choice, Selection, selected
from poprep.checkpoints.source import Source
from poprep.cli._text import file_name, progress
from poprep.files.atomic import writable_path
from poprep.files.dtypes import EXTENDED_FLOATS, named_dtype

_FLOATS = ["float16", "float32", "float64", *(dtype.name for dtype in EXTENDED_FLOATS)]
_OTHER_FORMATS = re.compile(
    r"\.(pt|pt2|pte|pth|bin|pkl|pickle|joblib|npy|gguf|ggml|msgpack|pb|keras|tflite|mlmodel|pdparams|ort|popef|"
    r"safetensor|sft|mat|zarr|json|ya?ml|txt|csv|parquet|zip|tar|gz|tgz|bz2|xz|zst)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("source", type=file_name, metavar="SOURCE")
    parser.add_argument("target", type=file_name, metavar="TARGET")
    parser.add_argument(
        "--only",
        action="append",
        metavar="WHAT",
        help="keep only 'weights', or the new names that match a pattern such as 'encoder.*'; may be repeated",
    )
    parser.add_argument(
        "--cast",
        choices=_FLOATS,
        metavar="DTYPE",
        help=f"convert floating-point tensors to one of {', '.join(_FLOATS)}; an overflow is refused",
    )
    parser.add_argument(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename a tensor, or many with a * on both sides, or drop it if NEW is empty; may be repeated",
    )
    parser.add_argument("--model", type=file_name, help="for an .onnx target: the model to put the tensors in")
    parser.add_argument("-f", "--force", action="store_true", help="replace TARGET if it exists")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    target = writable_path(arguments.target)
    format = interchange.format_of(target)
    if format == "checkpoint" and _OTHER_FORMATS.fullmatch(target.suffix.lower()):
        raise popart_exception(
            f"'{target}' names the format {target.suffix}, which convert does not write. End the name in .h5, "
            ".safetensors, .safetensors.index.json, .npz or .onnx."
        )
    if arguments.model and format != "onnx":
        raise popart_exception(f"--model is for a target that ends in .onnx, but the target is '{target}'.")
    with interchange.open_tensors(arguments.source) as source:
        if not source:
            raise popart_exception(f"'{arguments.source}' holds no tensors, so there is nothing to convert.")
        names = selected(source, _renaming(source, arguments.rename), Choice(arguments.only))
        with progress(target.name, sum(source.listed[name].stored.nbytes for name in names.values())) as advance:
            tensors = Selection(source, names, named_dtype(arguments.cast) if arguments.cast else None, advance)
            _write(target, tensors, arguments.model, arguments.force)
        if lost := interchange.left_behind(tensors, format):
            print(f"A .{format} file has no place for {', '.join(lost)}.", file=sys.stderr)
    print(f"Wrote {target}")
    return 0


def _write(target: Path, tensors: Source, model: Path | None, force: bool) -> None:
    format = interchange.format_of(target)
    if not force and (taken := files_replaced_by(target)):
        raise popart_exception(f"'{taken[0]}' exists. Choose another name, or pass --force to replace it.")
    if format == "safetensors":
        write_as_safetensors(target, tensors, force=force)
    elif format == "npz":
        interchange.write_as_npz(target, tensors)
    elif format == "onnx":
        interchange.write_as_onnx(target, tensors, model)
    else:
        interchange.write_as_checkpoint(target, tensors)


def _renaming(source: Source, rules: Sequence[str]) -> dict[str, str | None]:
    """Apply the first rule that fits each name. Wildcards leave optimizer state out, as that follows its weight."""
    renaming: dict[str, str | None] = {}
    weights = [name for name, listed in source.listed.items() if listed.role == "weight"]
    for rule in rules:
        old, equals, new = rule.rpartition("=")
        if not equals or (new and old not in source and new.count("*") != old.count("*")):
            raise popart_exception(f"--rename takes OLD=NEW, with as many * on each side, or OLD= alone; not {rule!r}.")
        pattern = re.compile("(.*)".join(map(re.escape, old.split("*"))), re.DOTALL)
        found = {old: new} if old in source else {}
        for match in filter(None, map(pattern.fullmatch, () if found else weights)):
            found[match[0]] = new and "".join(a + b for a, b in zip(new.split("*"), [*match.groups(), ""]))
        if not found:
            raise popart_exception(f"No tensor of {source.label} is called {old!r}. `poprep inspect` lists the names.")
        renaming = {name: new_name or None for name, new_name in found.items()} | renaming
    return renaming
