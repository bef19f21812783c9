"""Compare the tensors of two files: checkpoints, executables, safetensors, .npz or ONNX.

Elements match if |a - b| <= atol + rtol * |b|, or both are NaN. The status is 0 if all match, and 1 otherwise.
"""

from __future__ import annotations

import argparse
from collections.abc import Mapping

import numpy as np

from poprep.checkpoints.checkpoint_file import CheckpointFile
from poprep.checkpoints.interchange import open_tensors
from poprep.cli._text import file_name, progress, shown

_CHUNK = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("a", type=file_name, metavar="A")
    parser.add_argument("b", type=file_name, metavar="B")
    parser.add_argument("--atol", type=tolerance, default=0.0, help="the absolute tolerance (default: 0)")
    parser.add_argument("--rtol", type=tolerance, default=0.0, help="the tolerance relative to B (default: 0)")


def tolerance(text: str) -> float:
    """Parse --atol or --rtol."""
    if not (value := float(text)) >= 0:
        raise argparse.ArgumentTypeError(f"a tolerance must be 0 or more, not {text}")
    return value


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    lines = []
    with (
        open_tensors(arguments.a) as a,
        open_tensors(arguments.b) as b,
        progress("comparing", sum(x.stored.nbytes for name, x in a.listed.items() if name in b)) as advance,
    ):
        names = dict.fromkeys([*a, *b])
        for name in names:
            if name in a and name in b:
                difference = _tensor_difference(name, a, b, arguments.atol, arguments.rtol)
                advance(a.listed[name].stored.nbytes)
            else:
                difference = f"only in {arguments.a if name in a else arguments.b}"
            if difference:
                lines.append(f"{shown(name)}: {difference}")
    total = f"{len(lines)} of {len(names)} tensors differ" if lines else f"All {len(names)} tensors match"
    print(*lines, total, sep="\n")
    return int(bool(lines))


def _tensor_difference(
    name: str, a: Mapping[str, np.ndarray], b: Mapping[str, np.ndarray], atol: float, rtol: float
) -> str | None:
    if difference := _difference(a[name], b[name], atol, rtol):
        return difference
    # Replicas can be compared only between files that have as many.
    if not (isinstance(a, CheckpointFile) and isinstance(b, CheckpointFile)) or a.replicas != b.replicas:
        return None
    if not (a.listed[name].per_replica or b.listed[name].per_replica):
        return None
    difference = _difference(_by_replica(a, name), _by_replica(b, name), atol, rtol)
    return difference and f"in the values kept per replica, {difference}"


def _by_replica(file: CheckpointFile, name: str) -> np.ndarray:
    rows, grouping = file.per_replica(name), file.listed[name].grouping
    assert grouping
    return rows if rows is not None else (file[name] if grouping.count > 1 else file[name][None])[grouping.group_of]


def _difference(a: np.ndarray, b: np.ndarray, atol: float, rtol: float) -> str | None:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return f"{a.dtype}{list(a.shape)} against {b.dtype}{list(b.shape)}"
    a, b = a.reshape(-1), b.reshape(-1)
    if not np.can_cast(a.dtype, np.complex128):
        return None if np.array_equal(a, b) else "the values differ"
    count, largest = 0, np.float64(0)
    for start in range(0, a.size, _CHUNK):
        gaps = _gaps_beyond_tolerance(a[start : start + _CHUNK], b[start : start + _CHUNK], atol, rtol)
        count, largest = count + len(gaps), gaps.max(initial=largest)
    return f"{count:,} of {a.size:,} elements differ, by up to {largest:.6g}" if count else None


def _gaps_beyond_tolerance(a: np.ndarray, b: np.ndarray, atol: float, rtol: float) -> np.ndarray:
    unequal = (a != b) & ((a == a) | (b == b))
    # Python's integers keep the low bits that float64 would lose.
    wide = object if a.dtype.kind in "iu" and a.itemsize == 8 else complex if a.dtype.kind == "c" else float
    a, b = a[unequal].astype(wide), b[unequal].astype(wide)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(a - b).astype(float)
        return gaps[~(np.isfinite(gaps) & (gaps <= atol + rtol * np.abs(b).astype(float)))]
