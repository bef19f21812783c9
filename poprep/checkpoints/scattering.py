"""Getting a source's tensors to the ranks that hold them, whether or not those can see the file.

The first rank's source is the one that is loaded. A rank that has the very same file reads its own rows from it, and
shares the search for damage. A rank that lacks it, or has another file under its name, is sent its rows.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import numpy as np

from ipusim.engine.rows import Rows, Sharing
from ipusim.errors import popart_exception
from ipusim.state import Variable
from poprep.checkpoints.extras import Extras
from poprep.checkpoints.interchange import open_tensors
from poprep.checkpoints.locating import located
from poprep.checkpoints.matching import Match, Request, match
from poprep.checkpoints.metadata import from_inline, inline
from poprep.checkpoints.source import Source
from poprep.checkpoints.target import Target
from poprep.files.atomic import FileName, local_path
from poprep.files.container import piece_length, stamp_of
from poprep.job.agreement import agree, exchange
from poprep.job.distribution import Distribution, translated_errors
from poprep.job.together import Result, jointly

CALL = "load_checkpoint"


class Scattering:
    """A load whose source has been matched and verified on all ranks, and that has changed nothing yet.

    Every rank must make one, and then ask for the rows of the same variables in the same order.
    """

    def __init__(
        self,
        stack: ExitStack,
        distribution: Distribution,
        given: FileName | Mapping[str, Any],
        target: Target,
        request: Request,
    ) -> None:
        """`stack` gets the open file."""
        self._distribution, self._target = distribution, target
        self._rank, self._root = distribution.layout.rank, distribution.ranks[0]
        source, is_same = self._open(stack, given)
        self._source = source
        access = self._exchange("same" if is_same else "own" if source is not None else "none")
        self._sharers = [rank for rank, kind in access.items() if kind == "same"]
        self._receivers = [rank for rank, kind in access.items() if kind == "none"]
        self._match = self._jointly(lambda: Match() if source is None else match(source, target, request))
        self._verify(source)
        self.metadata = self._jointly(lambda: None if source is None else source.metadata)
        self.names = {name: recipe.per_replica for name, recipe in self._match.recipes.items()}
        """The variables to load, each with whether its replicas get values of their own."""
        self.scaled = [name for name, x in self._match.recipes.items() if x.source.listed[x.name].scale]
        """Those that come with their scale, and so are converted to the session's."""
        self.warnings = self._match.warnings
        if len(access) > 1:
            self._agree(source, "own" in access.values())

    def rows(self, name: str) -> Rows:
        """Return new rows of a variable for this rank's replicas."""
        variable = self._target.variables[name]
        sharing, parts = self._parts(variable, self._rank)
        data = np.empty((sharing.count, variable.type.size), variable.type.dtype)
        outs = {}
        for part, row in zip(parts, data):
            outs[part] = row[: _length(variable, part)]
            row[_length(variable, part) :] = np.zeros((), data.dtype)

        def fill() -> None:
            if self._receivers:
                with translated_errors():
                    self._send(variable) if self._rank == self._root else self._receive(variable, outs)
            if recipe := self._match.recipes.get(name):
                for (row, start), out in outs.items():
                    recipe.fill(row, start, out)

        self._jointly(fill)
        return Rows(data.reshape(sharing.count, *variable.type.shape), sharing)

    def extras(self, read: Callable[[Source], Extras]) -> tuple[Extras, str]:
        """Return what `read` gives for this rank's source, or else for the first rank's, and that source's label."""
        source = self._source
        found = self._jointly(lambda: None if source is None else (read(source), source.label))
        if self._receivers:
            told = self._exchange([found[0].inline(), found[1]] if found and self._rank == self._root else None)
            found = found or (Extras.from_inline(told[self._root][0]), told[self._root][1])
        assert found
        return found

    def _open(self, stack: ExitStack, given: FileName | Mapping[str, Any]) -> tuple[Source | None, bool]:
        """Return this rank's source, if it has one, and whether that is the first rank's very file."""

        def opened(source: FileName | Mapping[str, Any]) -> Source:
            # What `read_checkpoint` returned has more than a mapping does, and is for the program to close.
            return source if isinstance(source, Source) else stack.enter_context(open_tensors(source, "checkpoint"))

        name = self._jointly(lambda: None if isinstance(given, Mapping) else os.fsdecode(given))
        path = jointly(self._distribution, CALL, lambda: name and str(located(name)), once=True)
        first = jointly(self._distribution, CALL, lambda: opened(path or given), once=True)
        root_name, root_path, root_stamp = self._exchange([name, path, None if first is None else first.stamp])[
            self._root
        ]

        def follow() -> Source | None:
            if name is None or name != root_name:  # The program has chosen a source for this rank.
                return opened(given)
            with suppress(OSError, popart_exception):
                own = local_path(name) / os.path.basename(root_path) if os.path.isdir(local_path(name)) else name
                if stamp_of(local_path(own)) == root_stamp and (file := opened(own)).stamp == root_stamp:
                    return file
            return None

        source = self._jointly(lambda: first if self._rank == self._root else follow())
        is_same = source is not None and root_stamp is not None and source.stamp == root_stamp
        return source, is_same or self._rank == self._root

    def _verify(self, source: Source | None) -> None:
        """Search the whole source for damage, and then the tensors that are cast for values that do not fit."""
        shares = self._rank in self._sharers
        share, count = (self._sharers.index(self._rank), len(self._sharers)) if shares else (0, 1)
        findings = self._exchange(self._jointly(lambda: [] if source is None else source.scan(share, count)))

        def conclude() -> None:
            if source is not None:
                source.confirm(chain.from_iterable(findings[x] for x in (self._sharers if shares else [self._rank])))
            for recipe in list(self._match.recipes.values())[share::count]:
                recipe.check_cast()

        self._jointly(conclude)

    def _agree(self, source: Source | None, compare_contents: bool) -> None:
        """Check that ranks with a source load the same, and tell the others what the first rank loads."""
        recipes = self._match.recipes

        def describe() -> dict[str, str]:
            how = [(name, x.name, type(x).__name__, getattr(x, "axis", None)) for name, x in recipes.items()]
            needed = [recipe.name for recipe in recipes.values() if recipe.source is source]
            contents = source.fingerprint(needed) if source is not None and compare_contents else {}
            return {"what to load": repr(how)} | contents

        facts = self._jointly(describe)
        if self._receivers:
            plan = [facts, self.names, self.scaled, self.warnings, inline(self.metadata)]
            told = self._exchange(plan if self._rank == self._root else None)[self._root]
            if source is None:
                facts, self.names, self.scaled, self.warnings, metadata = told
                self.metadata = from_inline(metadata)
        agree(self._distribution, CALL, facts, "Every rank must load the same tensors in the same way.")

    def _parts(self, variable: Variable, rank: int) -> tuple[Sharing, list[tuple[int, int]]]:
        """Which of a rank's replicas share a row, and for each row the recipe's row and the index where it starts."""
        per_rank, grouping, per_replica = (
            self._distribution.layout.per_rank,
            variable.grouping,
            self.names[variable.name],
        )
        replicas = np.arange(rank * per_rank, (rank + 1) * per_rank)
        sharing = Sharing.of(replicas if per_replica else variable.holdings[replicas])
        firsts = replicas[sharing.first]
        starts = grouping.index_of[firsts] % variable.shards * variable.type.size
        return sharing, list(zip((firsts if per_replica else grouping.group_of[firsts]).tolist(), starts.tolist()))

    def _send(self, variable: Variable) -> None:
        """Read each piece once, for all the ranks that need it."""
        needers, failure = defaultdict(list), None
        for rank in self._receivers:
            for part in self._parts(variable, rank)[1]:
                needers[part].append(rank)
        for (row, start), ranks in sorted(needers.items()):
            length, step = _length(variable, (row, start)), piece_length(variable.type.dtype)
            for done in range(0, length, step):
                piece = np.empty(min(step, length - done), variable.type.dtype)
                try:
                    if not failure:
                        self._match.recipes[variable.name].fill(row, start + done, piece)
                except Exception as error:  # The others expect every piece, and learn of the failure afterwards.
                    failure = error
                self._distribution.transport.exchange({rank: [piece] for rank in ranks}, {}, _label(variable))
        if failure:
            raise failure

    def _receive(self, variable: Variable, outs: Mapping[tuple[int, int], np.ndarray]) -> None:
        step = piece_length(variable.type.dtype)
        for part in sorted(outs) if self._rank in self._receivers else ():
            for done in range(0, len(outs[part]), step):
                piece = outs[part][done : done + step]
                self._distribution.transport.exchange({}, {self._root: [piece]}, _label(variable))

    def _jointly(self, work: Callable[[], Result]) -> Result:
        return jointly(self._distribution, CALL, work)

    def _exchange(self, value: Any) -> dict[int, Any]:
        return exchange(self._distribution, value, CALL)


def _length(variable: Variable, part: tuple[int, int]) -> int:
    """How many elements of a row come from the source. The last shards end in padding."""
    return max(0, min(variable.type.size, math.prod(variable.whole_shape) - part[1]))


def _label(variable: Variable) -> str:
    return f"loading {variable.name!a}"
