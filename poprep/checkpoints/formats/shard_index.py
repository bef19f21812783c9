"""The JSON index with which Hugging Face ties a large model's files together."""

from __future__ import annotations

import json
import re
from pathlib import Path

from poprep.files.container import damaged

INDEX_NAME = re.compile(r".*\.(?P<format>safetensors|bin)(\.\w+)?\.index(\.\w+)?\.json", re.IGNORECASE)
"""A variant, such as fp16, stands before or after "index"."""


def read_index(path: Path) -> dict[str, Path]:
    """Return the file of each tensor."""
    try:
        files = {name: Path(file) for name, file in json.loads(path.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(path, f"it cannot be read as an index ({type(error).__name__}: {error})") from None
    return {name: shard_beside(path, file) for name, file in files.items()}


def shard_beside(index: Path, file: Path) -> Path:
    """Return the path of a file that `index` names. One that is missing, or outside the folder, raises."""
    if file.is_absolute() or ".." in file.parts or not (index.parent / file).is_file():
        raise damaged(index, f"it names the shard '{file}', which is not in its folder")
    return index.parent / file
