"""Describe a checkpoint or an executable, without reading its tensors."""

from __future__ import annotations

import argparse
import json
import math
from typing import Any

import numpy as np

from poprep.cli._text import file_name, shown, table
from poprep.storage.checkpoint_file import CheckpointFile
from poprep.storage.container import Container, Stored, dataset_path, dtype_name

_LONGEST_ARRAY = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=file_name, metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print JSON rather than a table")


def run(arguments: argparse.Namespace) -> int:
    with Container(arguments.file) as container, container.parsing():
        manifest = container.manifest
        summary = {"file": str(container.path), "bytes": container.size}
        summary |= {key: manifest[key] for key in ("kind", "version", "writer")}
        summary |= _checkpoint(container) if manifest["kind"] == "checkpoint" else _executable(container)
    print(json.dumps(summary, indent=2) if arguments.json else _as_text(summary))
    return 0


def _checkpoint(container: Container) -> dict[str, Any]:
    file = CheckpointFile(container)
    tensors = {
        name: _tensor(x.stored)
        | {"role": x.role, "groups": x.grouping and x.grouping.count, "per_replica": x.per_replica}
        for name, x in file.listed.items()
    }
    return {"replicas": file.replicas, "metadata": _plain(file.metadata), "tensors": tensors}


def _executable(container: Container) -> dict[str, Any]:
    manifest = container.manifest
    return {
        "hash": manifest["hash"],
        "compiled": manifest["compiled"],
        "popart_metadata": manifest["identity"] is not None,
        "metadata": manifest["metadata"],
        "tensors": {n: _tensor(container.datasets[dataset_path("variables", n)]) for n in manifest["variables"]},
    }


def _tensor(stored: Stored) -> dict[str, Any]:
    return {"dtype": dtype_name(stored.dtype), "shape": list(stored.shape), "bytes": stored.nbytes}


def _plain(value: Any) -> Any:
    """Metadata as strict JSON, for reading rather than for restoring."""
    if isinstance(value, np.ndarray | np.generic):
        if value.size > _LONGEST_ARRAY:
            return f"{dtype_name(value.dtype)}{list(value.shape)}"
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_json = math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)
    return value if is_json else str(value)


def _as_text(summary: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        return shown(value) if isinstance(value, str) else json.dumps(value)

    tensors, metadata = summary.pop("tensors"), summary.pop("metadata")
    if isinstance(metadata, dict):
        brief = summary["kind"] == "executable"  # Its anchors repeat the table below.
        summary |= {f"metadata.{shown(key)}": x for key, x in metadata.items() if not (brief and key == "anchors")}
    elif metadata is not None:
        summary["metadata"] = metadata
    parts = [table([(key, text(value)) for key, value in summary.items()])]
    if tensors:
        heading = ["tensor", *next(iter(tensors.values()))]
        parts.append(table([heading, *([shown(name), *map(text, row.values())] for name, row in tensors.items())]))
    return "\n\n".join(parts)
