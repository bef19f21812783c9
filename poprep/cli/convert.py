"""Convert between checkpoints, .npz files and ONNX initializers.

The suffixes .npz and .onnx choose those formats, and any other a checkpoint.
"""

from __future__ import annotations

import argparse
import sys

from ipusim.errors import popart_exception
from poprep.cli._text import file_name, shown
from poprep.storage.checkpoint_file import CheckpointFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=file_name, metavar="SOURCE")
    parser.add_argument("target", type=file_name, metavar="TARGET")
    parser.add_argument("--model", type=file_name, help="for an .onnx target: the model to put the tensors in")
    parser.add_argument("-f", "--force", action="store_true", help="replace TARGET if it exists")


def run(arguments: argparse.Namespace) -> int:
    from poprep.storage import interchange  # It loads ONNX, which the other commands do without.

    target, suffix = arguments.target, arguments.target.suffix.lower()
    if arguments.model and suffix != ".onnx":
        raise popart_exception(f"--model is for a target that ends in .onnx, but the target is '{target}'.")
    if target.exists() and not arguments.force:
        raise popart_exception(f"'{target}' exists. Choose another name, or pass --force to replace it.")
    with interchange.open_tensors(arguments.source) as tensors:
        if not tensors:
            raise popart_exception(f"'{arguments.source}' holds no tensors, so there is nothing to convert.")
        if suffix == ".npz":
            interchange.write_as_npz(target, tensors)
        elif suffix == ".onnx":
            interchange.write_as_onnx(target, tensors, arguments.model)
        else:
            interchange.write_as_checkpoint(target, tensors)
        if suffix in (".npz", ".onnx") and isinstance(tensors, CheckpointFile) and (lost := _left_behind(tensors)):
            print(f"A {suffix} file has no place for {', '.join(lost)}.", file=sys.stderr)
    print(f"Wrote {target}")
    return 0


def _left_behind(file: CheckpointFile) -> list[str]:
    replicas = [f"the other replicas' values of {shown(name)}" for name, x in file.listed.items() if x.per_replica]
    return replicas if file.metadata is None else ["the metadata", *replicas]
