"""List the tensors and metadata of a file, or the checkpoints in a CheckpointManager's folder.

It takes checkpoints, executables, safetensors, torch.save, .npz and ONNX files, and folders from Hugging Face and
torch.distributed.checkpoint. For a manager's folder, the tensors are those of its latest checkpoint.
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from poprep.checkpoints.checkpoint_file import CheckpointFile, open_checkpoint
from poprep.checkpoints.folder import Health, numbered_files
from poprep.checkpoints.interchange import ExecutableVariables, open_tensors
from poprep.checkpoints.locating import located, stored_format
from poprep.checkpoints.source import Source, tied_names
from poprep.cli._text import file_name, progress, shown
from poprep.files.atomic import DamagedFileError
from poprep.files.container import piece_length
from poprep.files.dtypes import EXTENDED_FLOATS, dtype_name, is_real
from poprep.reports.wording import aligned

_LONGEST_ARRAY = 64
_LONGEST_CELL = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("file", type=file_name, metavar="PATH")
    parser.add_argument("--json", action="store_true", help="print JSON rather than a table")
    parser.add_argument("--stats", action="store_true", help="read each tensor: its range, NaNs and infinities")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    path, with_stats = arguments.file, arguments.stats
    summary = _folder(path, with_stats) if path.is_dir() and numbered_files(path) else _file(located(path), with_stats)
    print(json.dumps(summary, indent=2) if arguments.json else _as_text(summary))
    return 0


def _folder(folder: Path, with_stats: bool) -> dict[str, Any]:
    files = numbered_files(folder)
    steps, latest, health = [], None, Health(files)
    for step, path in files:
        row = {"step": step, "file": path.name, "bytes": None, "state": "damaged", "metadata": None}
        try:
            with open_checkpoint(path) as file:
                state = "not finite" if health.faults(path) else "finite"
                row |= {"bytes": file.container.size, "state": state, "metadata": _plain(file.metadata)}
            latest = path
        except DamagedFileError:
            pass
        steps.append(row)
    return {"folder": str(folder), "steps": steps} | (_file(latest, with_stats) if latest else {})


def _file(path: Path, with_stats: bool) -> dict[str, Any]:
    with open_tensors(path) as source:
        summary: dict[str, Any] = {"file": str(path), "bytes": path.stat().st_size, "kind": stored_format(path)}
        summary |= {"metadata": _plain(source.metadata)}
        optional: dict[str, Any] = {"extras": source.extras.names, "only": source.only}
        optional["tied"] = [[name, *others] for name, others in tied_names(source.listed).items() if others]
        summary |= {key: value for key, value in optional.items() if value}
        tensors: dict[str, dict[str, Any]] = {
            name: {"dtype": dtype_name(x.stored.dtype), "shape": list(x.stored.shape), "bytes": x.stored.nbytes}
            for name, x in source.listed.items()
        }
        if isinstance(source, CheckpointFile | ExecutableVariables):
            with source.container.parsing():
                summary |= _header(source.container.manifest)
        if isinstance(source, CheckpointFile):
            for name, x in source.listed.items():
                tensors[name] |= {"role": x.role, "groups": x.grouping and x.grouping.count}
                tensors[name] |= {"per_replica": x.per_replica}
            if kinds := sorted({x.optimizer for x in source.listed.values() if x.optimizer}):
                summary["optimizer"] = ", ".join(kinds)
        if with_stats:
            with progress(path.name, sum(row["bytes"] for row in tensors.values())) as advance:
                for name, row in tensors.items():
                    row |= _plain(_stats(source, name))
                    advance(row["bytes"])
    return summary | {"tensors": tensors}


def _header(manifest: dict[str, Any]) -> dict[str, Any]:
    header = {key: manifest[key] for key in ("kind", "version", "writer")}
    if manifest["kind"] == "checkpoint":
        return header | {"replicas": manifest["replicas"]}
    header |= {key: manifest[key] for key in ("hash", "compiled")}
    return header | {"popart_metadata": manifest["identity"] is not None, "metadata": manifest["metadata"]}


def _stats(source: Source, name: str) -> dict[str, Any]:
    """The range of the finite values and the counts of the others, over every replica's value if those differ."""
    rows = source.per_replica(name)
    flat = np.ravel(source[name] if rows is None else rows)
    extremes, nans, infinities, step = [], 0, 0, piece_length(flat.dtype)
    for start in range(0, flat.size if is_real(flat.dtype) else 0, step):
        piece = flat[start : start + step]
        piece = piece.astype(np.float32) if piece.dtype in EXTENDED_FLOATS else piece
        nans, infinities = nans + int(np.isnan(piece).sum()), infinities + int(np.isinf(piece).sum())
        if len(finite := piece[np.isfinite(piece)]):
            extremes += [finite.min().item(), finite.max().item()]
    return {"min": min(extremes, default=None), "max": max(extremes, default=None), "nan": nans, "inf": infinities}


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
    steps, tensors, metadata = summary.pop("steps", []), summary.pop("tensors", {}), summary.pop("metadata", None)
    if isinstance(metadata, dict):
        brief = summary["kind"] == "executable"  # Its anchors repeat the table below.
        summary |= {f"metadata.{shown(key)}": x for key, x in metadata.items() if not (brief and key == "anchors")}
    elif metadata is not None:
        summary["metadata"] = metadata
    facts = aligned([(key, _text(value)) for key, value in summary.items()])
    parts = [_rows(steps), facts, _rows([{"tensor": name} | row for name, row in tensors.items()])]
    return "\n\n".join(filter(None, parts))


def _rows(rows: list[dict[str, Any]]) -> str:
    def cell(key: str, value: Any) -> str:
        text = f"{value:.6g}" if key in ("min", "max") and isinstance(value, float) else _text(value)
        return text[: _LONGEST_CELL - 3] + "..." if key == "metadata" and len(text) > _LONGEST_CELL else text

    return aligned([list(rows[0]), *([cell(*item) for item in row.items()] for row in rows)]) if rows else ""


def _text(value: Any) -> str:
    return shown(value) if isinstance(value, str) else json.dumps(value)
