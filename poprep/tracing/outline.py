"""Listing the points of a Program, and choosing what to record of each.

Neighbouring instructions with one site are one op of the user's. Only what they pass on is a point, so the engine still
fuses the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby

from ipusim.engine.resident import resident_entries
from ipusim.errors import popart_exception
from ipusim.ops.collective import ReduceScatter
from ipusim.ops.elementwise import Elementwise
from ipusim.ops.transfer import HostLoad, HostStore, RemoteLoad, RemoteStore, StreamOp
from ipusim.passes.deferral import deferred_slots
from ipusim.passes.prune import prune
from ipusim.passes.rewriting import everywhere
from ipusim.passes.strips import score_slots
from ipusim.program import Branch, Instruction, Program, Region, Repeat, Slot
from ipusim.site import Site
from ipusim.state import Variable
from ipusim.wording import first_few
from poprep.compiler.reserved import GRADIENT
from poprep.files.digests import digest
from poprep.tracing.points import VARIABLE, Point, code_at
from poprep.tracing.record import SUMMARY_BYTES

_MOST_SUMMARY_BYTES = 1 << 28
_LARGE_COPY_BYTES = 1 << 18
_LEARNT_ROLES = ("weight", "optimizer_state")
_ALWAYS_RECORDED = (VARIABLE, HostLoad.__name__, RemoteLoad.__name__)
"""Findings work out from these which replicas are equal, if `only` hides the rest."""


class Exact(str):
    """In `only`, a name that stands for one result, if there is one, and not for what is inside its module."""


class Outline:
    """The points of one entry, in the order of their first iterations."""

    def __init__(self, program: Program, entry: str) -> None:
        self.program, self.entry = program, program.entries[entry]
        self.region = everywhere(prune, self.entry.region)
        self.points: list[Point] = []
        self.number_of: dict[Slot, int] = {}
        by_home = {x.remote: x for x in program.variables.values() if x.remote}
        shards = {name: by_home[home] for home, name in resident_entries(program).items() if home in by_home}
        self.variables: dict[str | int, Variable] = dict([*program.variables.items(), *shards.items()])
        """By the name of the state, or the number of the remote buffer, that holds them."""
        self.variables |= {buffer: x for (buffer, _), x in by_home.items()}
        self._sources: dict[Slot | int, set[int]] = {}
        """The points that each slot or remote buffer is, or is made from."""
        self._is: dict[Slot, int] = {}
        self._from_data: set[Slot] = set()
        self._time = 0
        self._shards = {(x.type.meta_shape, x.type.size): x.shards for x in program.variables.values()}
        """How many shards make up a tensor, by its whole shape and the size of one."""
        for name, slot in zip(self.entry.reads, self.region.parameters):
            self._add_state(slot, name)
        self._visit(self.region)
        for name, slot in zip(self.entry.writes, self.region.results):
            self._add_result(slot, name)

    def choose(self, only: Sequence[str] | None, budget: float) -> None:
        """Decide which points get summaries, and which of them values too, the smallest first."""
        exact = {x for x in only or () if isinstance(x, Exact)}
        named = {x for x in self.points if only is None or not exact.isdisjoint(x.names)}
        named |= {point for x in only or () if x not in exact for point in self._matching(x)}
        replicas = self.program.replicas
        wanted = [x for x in self.points if x in named or x.result or x.op in _ALWAYS_RECORDED]
        limit = _most_iterations([x.iterations for x in wanted], _MOST_SUMMARY_BYTES // (SUMMARY_BYTES * replicas))
        for point in sorted(wanted, key=lambda x: x.nbytes * min(x.iterations, limit)):
            point.recorded = min(point.iterations, limit)
            if point in named:
                budget -= point.nbytes * point.recorded * replicas
                point.has_values = budget >= 0
        # The engine never holds these for all replicas at once, so a look would cost far more than the run.
        lazy = deferred_slots([self.region], Elementwise)
        lazy.update(*map(score_slots, [self.region, *(inner for x in self.region.walk() for inner in x.regions)]))
        for slot, number in self.number_of.items():
            point = self.points[number]
            is_weight_copy = slot not in self._from_data and point.nbytes >= _LARGE_COPY_BYTES and point.op != VARIABLE
            if (slot in lazy or is_weight_copy) and not (point.has_values or point.result):
                point.recorded = 0

    def _matching(self, pattern: str) -> list[Point]:
        def matches(name: str) -> bool:
            return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[./]*")

        found = [
            point
            for point in self.points
            if any(matches(x.removeprefix(GRADIENT)) or matches(x) for x in (point.site.module, *point.names))
        ]
        if not found:
            known = dict.fromkeys(x.site.module or x.variable for x in self.points if x.site.module or x.variable)
            raise popart_exception(
                f"`only` has {pattern!r}, which matches no tensor or module. There are {first_few(map(repr, known))}."
            )
        return found

    def _visit(self, region: Region) -> None:
        ops = [list(group) for _, group in groupby(region.instructions, _user_op)]
        maker = {y: number for number, op in enumerate(ops) for instruction in op for y in instruction.outputs}
        passed_on = {x for number, op in enumerate(ops) for i in op for x in i.inputs if maker.get(x) != number}
        passed_on.update(region.results)
        for instruction in region.instructions:
            if instruction.regions:
                self._visit_control(instruction)
            else:
                self._visit_op(instruction, passed_on)

    def _visit_op(self, instruction: Instruction, passed_on: set[Slot]) -> None:
        op, inputs = instruction.op, _without_cursor(instruction, instruction.inputs)
        reads = {number for x in inputs for number in self._sources.get(x, ())}
        if isinstance(op, ReduceScatter):
            self._shards[instruction.outputs[0].type.meta_shape, instruction.outputs[0].type.size] = op.grouping.size
        elif isinstance(op, RemoteLoad):
            reads |= self._sources.get(op.buffer, set())
        elif isinstance(op, RemoteStore):
            self._sources.setdefault(op.buffer, set()).update(reads)
        if isinstance(op, HostStore) or (isinstance(op, RemoteStore) and op.buffer in self.variables):
            x = inputs[-1]
            point = self.points[self._is[x]] if x in self._is else self._add(x, op.name, instruction.site, "")
            point.result = op.stream if isinstance(op, HostStore) else op.effect
        for y in _without_cursor(instruction, instruction.outputs):
            self._sources[y] = reads
            if isinstance(op, HostLoad | RemoteLoad) or not self._from_data.isdisjoint(inputs):
                self._from_data.add(y)
            if (y in passed_on or y.aliases) and (inputs or op.effect):
                site = instruction.site
                site = replace(site, name=op.stream) if isinstance(op, HostLoad) and not site.name else site
                self._add(y, op.name, site, digest(repr(op)))

    def _visit_control(self, instruction: Instruction) -> None:
        op, first, started = instruction.op, len(self.points), self._time
        arguments = instruction.inputs[1:] if isinstance(op, Branch) else instruction.inputs
        is_counted = isinstance(op, Repeat) and not op.conditional
        is_once = isinstance(op, Repeat) and is_counted and op.count == 1
        for region in instruction.regions:
            carried = len(region.results) if isinstance(op, Repeat) and not is_once else 0
            for index, (inner, outer) in enumerate(zip(region.parameters, arguments)):
                # Until the body has been visited, a negative number stands for the previous iteration's result.
                self._flow(outer, inner, is_same=index >= carried)
                self._sources[inner] |= {-1 - id(inner)} if index < carried else set()
            self._visit(region)
            previous = {
                -1 - id(x): self._sources.get(y, set()) for x, y in zip(region.parameters[:carried], region.results)
            }
            for point in self.points[first:] if carried else ():
                point.reads = sorted(_resolved(set(point.reads), previous))
            for inner, outer in zip(region.results, instruction.outputs):
                self._flow(inner, outer, is_same=is_once)
                self._sources[outer] = _resolved(self._sources[outer], previous)
                if is_counted and inner in self._is:  # Its last iteration is the loop's result.
                    self.points[self._is[inner]].names += _names(outer)
        if isinstance(op, Repeat) and op.count != 1:
            ticks = self._time - started
            self._time = started + ticks * op.count
            for point in self.points[first:]:
                point.loops.insert(0, (op.count, ticks))
        for y in () if is_counted else instruction.outputs:
            self._add(y, op.name, instruction.site, "")

    def _flow(self, source: Slot, target: Slot, is_same: bool) -> None:
        self._sources[target] = self._sources.get(target, set()) | self._sources.get(source, set())
        if source in self._from_data:
            self._from_data.add(target)
        if is_same and source in self._is:
            self._is[target] = self._is[source]
            self.points[self._is[source]].names += _names(target)

    def _add_state(self, slot: Slot, name: str) -> Point:
        name = self.variables[name].name if name in self.variables else name
        point = self._add(slot, VARIABLE, Site(name=name), "")
        point.variable, point.names = name, [*point.names, name]
        return point

    def _add_result(self, slot: Slot, name: str) -> None:
        if not (variable := self.variables.get(name)) or variable.role not in _LEARNT_ROLES:
            return
        point = self.points[self._is[slot]] if slot in self._is else self._add_state(slot, name)
        point.result, point.variable = variable.name, point.variable or variable.name
        point.names.append(variable.name)

    def _add(self, slot: Slot, op: str, site: Site, attributes: str) -> Point:
        point = Point(op, site, code_at(site), attributes, _names(slot), slot.shape, slot.dtype, self._time)
        point.reads = sorted(self._sources.get(slot, ()))
        if (shards := self._shards.get((slot.type.meta_shape, slot.type.size))) and slot.type.meta_shape:
            point.filled = math.prod(slot.type.meta_shape) / (slot.type.size * shards) if slot.type.size else 1
        self.number_of[slot] = self._is[slot] = len(self.points)
        self._sources[slot] = {len(self.points)}
        self.points.append(point)
        self._time += 1
        return point


def _user_op(instruction: Instruction) -> object:
    return instruction if instruction.op.effect or instruction.regions else instruction.site


def _without_cursor(instruction: Instruction, slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
    return slots[:-1] if isinstance(instruction.op, StreamOp) else slots


def _names(slot: Slot) -> list[str]:
    return list(dict.fromkeys(filter(None, [slot.name, *slot.aliases])))


def _resolved(numbers: set[int], previous: dict[int, set[int]]) -> set[int]:
    """Replace each stand-in for a loop's previous result by the points of that result."""

    def reached(number: int) -> Iterator[int]:
        if number not in seen:
            seen.add(number)
            yield from (x for other in previous[number] for x in reached(other)) if number in previous else [number]

    seen: set[int] = set()
    return {x for number in numbers for x in reached(number)}


def _most_iterations(counts: Sequence[int], room: int) -> int:
    """Return the largest limit, at least 1, that keeps the sum of the limited counts within `room`."""
    for done, count in enumerate(ordered := sorted(counts)):
        if count * (len(ordered) - done) > room:
            return max(room // (len(ordered) - done), 1)
        room -= count
    return max(counts, default=1)
