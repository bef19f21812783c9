"""Convert between checkpoints, safetensors, PyTorch's files, .npz files and ONNX initializers.

The suffixes .safetensors, .pt, .npz and .onnx choose those formats, and .safetensors.index.json chooses shards with an
index. A name with no suffix, or one such as .h5 or .ckpt, is a checkpoint. SOURCE may be a folder.
"""

from __future__ import annotations

import argparse

from ipusim.errors import popart_exception
from poprep.checkpoints.interchange import open_tensors
from poprep.checkpoints.selection import Selection
from poprep.cli._files import add_selection, chosen_names, target_format, write
from poprep.cli._text import file_name, progress
from poprep.files.dtypes import EXTENDED_FLOATS, named_dtype

_FLOATS = ["float16", "float32", "float64", *(dtype.name for dtype in EXTENDED_FLOATS)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("source", type=file_name, metavar="SOURCE")
    parser.add_argument("target", type=file_name, metavar="TARGET")
    add_selection(parser, "SOURCE")
    parser.add_argument(
        "--cast",
        choices=_FLOATS,
        metavar="DTYPE",
        help=f"convert floating-point tensors to one of {', '.join(_FLOATS)}; an overflow is refused",
    )
    parser.add_argument("--model", type=file_name, help="for an .onnx target: the model to put the tensors in")
    parser.add_argument("-f", "--force", action="store_true", help="replace TARGET if it exists")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    target, dtype = arguments.target, named_dtype(arguments.cast) if arguments.cast else None
    if target_format(target) != "onnx" and arguments.model:
        raise popart_exception(f"--model is for a target that ends in .onnx, but the target is '{target}'.")
    with open_tensors(arguments.source) as source:
        if not source:
            raise popart_exception(f"'{arguments.source}' holds no tensors, so there is nothing to convert.")
        names = chosen_names(source, arguments)
        with progress(target.name, sum(source.listed[name].stored.nbytes for name in names.values())) as advance:
            tensors = Selection(source, names, arguments.only is not None, dtype, advance)
            write(target, tensors, arguments.force, arguments.model)
    print(f"Wrote {target}")
    return 0
