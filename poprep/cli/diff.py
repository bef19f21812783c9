"""Compare the tensors of two files or folders, of any formats and dtypes, or find the first difference of two traces.

Elements match if |a - b| <= atol + rtol * |b|, or both are NaN. The status is 0 if all match, and 1 otherwise.
"""

from __future__ import annotations

import argparse
import sys

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints.interchange import open_tensors
from poprep.checkpoints.selection import Choice, Selection, matches
from poprep.checkpoints.source import Listed, Source
from poprep.cli._files import add_selection, chosen_names
from poprep.cli._text import file_name, progress, shown
from poprep.files.dtypes import EXTENDED_FLOATS
from poprep.reports.wording import counted
from poprep.tracing.trace_file import is_trace
from poprep.tracing.traces import first_difference, load_trace

_CHUNK = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("a", type=file_name, metavar="A")
    parser.add_argument("b", type=file_name, metavar="B")
    parser.add_argument("--atol", type=tolerance, default=0.0, help="the absolute tolerance (default: 0)")
    parser.add_argument("--rtol", type=tolerance, default=0.0, help="the tolerance relative to B (default: 0)")
    parser.add_argument(
        "--html", type=file_name, metavar="PATH", help="for traces, also write a page of where they differ"
    )
    add_selection(parser, "A")
    parser.add_argument(
        "--regroup",
        action="append",
        default=[],
        type=regrouping,
        metavar="PATTERN=AXIS",
        help="first join the replica groups of these tensors along an axis of one group's tensor or, if AXIS is "
        "empty, take them as copies of one; may be repeated",
    )


def regrouping(text: str) -> tuple[str, int | None]:
    """Parse --regroup."""
    pattern, equals, axis = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"it takes PATTERN=AXIS, as in '*.query=1', not {text!r}")
    return pattern, None if axis in ("", "None") else int(axis)


def tolerance(text: str) -> float:
    """Parse --atol or --rtol."""
    if not (value := float(text)) >= 0:
        raise argparse.ArgumentTypeError(f"a tolerance must be 0 or more, not {text}")
    return value


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    if is_trace(arguments.a) or is_trace(arguments.b) or arguments.html:
        return _compare_traces(arguments)
    lines, is_chosen = [], Choice(arguments.only)
    with open_tensors(arguments.a) as first, open_tensors(arguments.b) as second:
        a = Selection(first, chosen_names(first, arguments))
        b = Selection(second, {name: name for name, x in second.listed.items() if is_chosen(name, x.role)})
        names = a.listed | b.listed
        for pattern, _ in arguments.regroup:
            if not any(matches(pattern, name, x.role) for name, x in names.items()):
                raise popart_exception(f"--regroup has {pattern!r}, which matches no tensor.")
        with progress("comparing", sum(x.stored.nbytes for name, x in a.listed.items() if name in b)) as advance:
            for name in names:
                if name in a and name in b:
                    difference = _tensor_difference(name, a, b, arguments)
                    advance(a.listed[name].stored.nbytes)
                else:
                    difference = f"only in {arguments.a if name in a else arguments.b}"
                if difference:
                    lines.append(f"{shown(name)}: {difference}")
        if not arguments.only and (extras := dict.fromkeys([*first.extras.names, *second.extras.names])):
            print(f"The extras are not compared: {', '.join(map(shown, extras))}.", file=sys.stderr)
    total = f"{len(lines)} of {len(names)} tensors differ" if lines else f"All {len(names)} tensors match"
    print(*lines, total, sep="\n")
    return int(bool(lines))


def _compare_traces(arguments: argparse.Namespace) -> int:
    if arguments.only or arguments.rename or arguments.regroup:
        raise popart_exception("--only, --rename and --regroup are for checkpoints. Give --only to `poprep trace`.")
    a, b = load_trace(arguments.a), load_trace(arguments.b)
    difference = first_difference(a, b, arguments.rtol, arguments.atol)
    if arguments.html:
        b.to_html(arguments.html, a, arguments.rtol, arguments.atol)
    print(difference or f"The traces agree in the {counted(min(len(a.runs), len(b.runs)), 'run')} that both have")
    return int(bool(difference))


def _tensor_difference(name: str, a: Source, b: Source, arguments: argparse.Namespace) -> str | None:
    atol, rtol = arguments.atol, arguments.rtol
    if axes := [axis for pattern, axis in arguments.regroup if matches(pattern, name, a.listed[name].role)]:
        return _regrouped_difference(_by_group(a, b, name), _by_group(b, a, name), axes[0], atol, rtol)
    if difference := _difference(a[name], b[name], atol, rtol):
        return difference
    if a.replicas is None or a.replicas != b.replicas:  # Replicas can be compared only between files with as many.
        return None
    if not (a.listed[name].per_replica or b.listed[name].per_replica):
        return None
    difference = _difference(_by_replica(a, name), _by_replica(b, name), atol, rtol)
    return difference and f"in the values kept per replica, {difference}"


def _by_group(file: Source, other: Source, name: str) -> np.ndarray:
    """Return a tensor with a first axis for its groups. If none were recorded, an axis that `other` lacks is that."""

    def has_groups(listed: Listed) -> bool:
        return bool(listed.grouping and listed.grouping.count > 1)

    ours, theirs = file.listed[name], other.listed[name]
    has_axis = has_groups(ours) or len(ours.stored.shape) > len(theirs.stored.shape) - has_groups(theirs)
    return file[name] if has_axis else file[name][None]


def _regrouped_difference(a: np.ndarray, b: np.ndarray, axis: int | None, atol: float, rtol: float) -> str | None:
    if axis is None or a[0].size == b[0].size == 1:  # Such as a step count.
        pairs = [*((x, b[0]) for x in a), *((a[0], x) for x in b[1:])]
        return next(filter(None, (_difference(x, y, atol, rtol) for x, y in pairs)), None)
    if not -(rank := min(a.ndim, b.ndim) - 1) <= axis < rank:
        return f"{list(a.shape[1:])} and {list(b.shape[1:])} cannot be joined along axis {axis}"
    return _difference(np.concatenate(a, axis), np.concatenate(b, axis), atol, rtol)


def _by_replica(file: Source, name: str) -> np.ndarray:
    rows, grouping = file.per_replica(name), file.listed[name].grouping
    assert grouping
    return rows if rows is not None else (file[name] if grouping.count > 1 else file[name][None])[grouping.group_of]


def _difference(a: np.ndarray, b: np.ndarray, atol: float, rtol: float) -> str | None:
    are_numbers = np.can_cast(a.dtype, np.complex128) and np.can_cast(b.dtype, np.complex128)
    if a.shape != b.shape or not (are_numbers or a.dtype.kind == b.dtype.kind):
        return f"{a.dtype}{list(a.shape)} against {b.dtype}{list(b.shape)}"
    a, b = a.reshape(-1), b.reshape(-1)
    if not are_numbers:
        return None if np.array_equal(a, b, equal_nan=a.dtype.kind in "Mm") else "the values differ"
    count, largest = 0, np.float64(0)
    for start in range(0, a.size, _CHUNK):
        gaps = _gaps_beyond_tolerance(a[start : start + _CHUNK], b[start : start + _CHUNK], atol, rtol)
        count, largest = count + len(gaps), gaps.max(initial=largest)
    dtypes = "" if a.dtype == b.dtype else f" ({a.dtype} against {b.dtype})"
    return f"{count:,} of {a.size:,} elements differ, by up to {largest:.6g}{dtypes}" if count else None


def _gaps_beyond_tolerance(a: np.ndarray, b: np.ndarray, atol: float, rtol: float) -> np.ndarray:
    a, b = (x.astype(np.float32) if x.dtype in EXTENDED_FLOATS else x for x in (a, b))
    unequal = (a != b) & ((a == a) | (b == b))
    # Python's integers keep the low bits that float64 would lose.
    kinds = {a.dtype.kind, b.dtype.kind}
    wide = object if kinds <= set("iu") and 8 in (a.itemsize, b.itemsize) else complex if "c" in kinds else float
    a, b = a[unequal].astype(wide), b[unequal].astype(wide)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(a - b).astype(float)
        return gaps[~(np.isfinite(gaps) & (gaps <= atol + rtol * np.abs(b).astype(float)))]
