"""Telling a file's format from its first bytes, whatever its name says."""

from __future__ import annotations

import re
from pathlib import Path

from ipusim.errors import popart_exception

_SIGNATURES = {
    "HDF5": rb"\x89HDF\r\n\x1a\n",
    "safetensors": rb".{4}\0{4}\{\s*[\"}]",
    "zip": rb"PK\x03\x04",
    "PyTorch": rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",  # Before it used zip files.
    "pickle": rb"\x80[\x02-\x05]",
    "NumPy": rb"\x93NUMPY",
    "GGUF": rb"GGUF",
    "TensorFlow Lite": rb".{4}TFL3",
    "gzip": rb"\x1f\x8b\x08",
    "ONNX": rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]",  # The IR version, and the tag of the next field.
    "JSON": rb"\s*\{\s*\"",
    "Git LFS": rb"version https://git-lfs",
}


def format_in(path: Path) -> str | None:
    """Return the name of the file's format, or None if it is not a known one. Raise `OSError` if it cannot be read."""
    with path.open("rb") as stream:
        start = stream.read(32)
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, start, re.DOTALL)), None)


def other_format_error(path: Path, found: str, new: str) -> popart_exception:
    """Return the error for a write that would replace a file of the format `found`."""
    return popart_exception(
        f"'{path}' holds another format ({found}), and writing this {new} file would destroy it. Choose another name, "
        "or remove that file first."
    )
