"""Average the weights of several checkpoints, or of files of any other format.

A CheckpointManager's folder stands for all its finite steps. Floating-point weights are summed in float64. Other
weights, such as counters, are the last source's. TARGET's suffix chooses its format, as for `poprep convert`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints.folder import Health, numbered_files
from poprep.checkpoints.interchange import open_tensors
from poprep.checkpoints.source import Source, tied_names
from poprep.cli._files import target_format, write
from poprep.cli._text import file_name, progress, whole_number
from poprep.files.dtypes import is_floating


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("sources", nargs="+", type=file_name, metavar="SOURCE")
    parser.add_argument("target", type=file_name, metavar="TARGET")
    parser.add_argument(
        "--last", type=whole_number, metavar="N", help="take only the latest N steps of a manager's folder"
    )
    parser.add_argument("-f", "--force", action="store_true", help="replace TARGET if it exists")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    target_format(arguments.target)
    paths = [path for source in arguments.sources for path in _files_at(source, arguments.last)]
    with ExitStack() as stack:
        sources = [stack.enter_context(open_tensors(path)) for path in paths]
        total = sum(x.stored.nbytes for x in sources[-1].listed.values() if x.role == "weight")
        average = _Average(sources, stack.enter_context(progress(arguments.target.name, total)))
        write(arguments.target, average, arguments.force)
    print(f"Wrote {arguments.target}, the average of {', '.join(map(str, paths))}")
    return 0


def _files_at(path: Path, last: int | None) -> list[Path]:
    steps = numbered_files(path) if path.is_dir() else []
    health = Health(steps)
    if diverged := [step for step, file in steps if health.faults(file)]:
        print(f"Left out the steps {diverged} of '{path}', which are not finite.", file=sys.stderr)
    return [file for step, file in steps if step not in diverged][-last if last else 0 :] or [path]


class _Average(Source):
    """Only the weights, since an average of optimizer states belongs to no run."""

    def __init__(self, sources: Sequence[Source], advance: Callable[[int], object]) -> None:
        self._sources, self._advance, last = sources, advance, sources[-1]
        self.label, self.only, self.has_whole_model = "the average", last.only, last.has_whole_model
        shapes = [{name: x.stored.shape for name, x in s.listed.items() if x.role == "weight"} for s in sources]
        for source, theirs in zip(sources, shapes):
            if names := sorted(x for x in theirs.keys() | shapes[-1].keys() if theirs.get(x) != shapes[-1].get(x)):
                raise popart_exception(
                    f"{source.label} and {last.label} do not have the same weights: {names[0]!r} is missing from one, "
                    "or has another shape. `poprep diff --only weights` lists all that differ."
                )
        if not shapes[-1]:
            raise popart_exception(f"{last.label} holds no weights, so there is nothing to average.")
        is_tied_alike = all(_ties(source) == _ties(last) for source in sources)
        self.listed = {
            name: replace(last.listed[name], per_replica=False, tie=last.listed[name].tie if is_tied_alike else None)
            for name in shapes[-1]
        }

    def read(self, name: str) -> np.ndarray:
        stored = self.listed[name].stored
        self._advance(stored.nbytes)
        if not (is_floating(stored.dtype) or stored.dtype.kind == "c"):
            return self._sources[-1][name]
        total = np.zeros(stored.shape, np.complex128 if stored.dtype.kind == "c" else np.float64)
        for source in self._sources:
            total += source[name].astype(total.dtype)
        total /= len(self._sources)
        return total.astype(stored.dtype)


def _ties(source: Source) -> set[frozenset[str]]:
    return {frozenset([name, *others]) for name, others in tied_names(source.listed).items() if others}
