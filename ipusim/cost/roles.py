"""What each buffer holds, for a program that spells out its own training step.

PopXL calls every variable a weight, and a remote load's result is a tensor like any other. Their uses tell them apart.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ipusim.cost.steps import Buffer, DeviceStep, Schedule, works_in_place
from ipusim.ops.collective import AllGather, ReduceScatter
from ipusim.ops.shape import Assign
from ipusim.ops.transfer import HostStore, IpuCopy, RemoteLoad, RemoteOp, RemoteStore
from ipusim.program import Program
from ipusim.wording import first_few

_COPIES = (AllGather, Assign, IpuCopy, RemoteLoad)
Edges = Mapping[Buffer, list[Buffer]]


@dataclass(frozen=True)
class _Use:
    """A step's buffers, remote ones included, and how often it runs."""

    step: DeviceStep
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    times: int


def infer_roles(schedule: Schedule, program: Program) -> None:
    """Set the kind of each buffer from its uses. A copy of a variable or an accumulator takes its kind and name."""
    uses = list(_uses(schedule))
    entry_names = _name_remote_buffers(schedule, program)
    variables = {x for x in (*schedule.state, *schedule.remote.values()) if x.kind == "weight"}
    feeds: dict[Buffer, list[Buffer]] = defaultdict(list)
    for use in uses:
        for x in use.reads:
            feeds[x] += use.writes
    for x, carried in schedule.loop_inputs:
        feeds[x].append(carried)

    backward = (y for use in uses if use.step.site.part == "backward" for y in use.writes if y not in variables)
    gradients = _reached(backward, feeds, lambda y: y not in variables)
    firsts = _accumulators(uses, gradients, variables, schedule.loop_inputs)
    in_model = _feeding_the_model(uses, feeds, gradients, variables)
    weights = variables & in_model
    accumulators = {x for x, first in firsts.items() if first not in weights}
    for x in accumulators:
        x.kind, x.name = "accumulator", x.name if x.resident else firsts[x].name
    others = variables - weights - accumulators
    for x in others & _reached(weights, _reversed(feeds), lambda x: x not in in_model):
        x.kind = "optimizer_state"
    state = variables | accumulators
    for x in _reached(others | accumulators, feeds, lambda y: y not in state and y not in in_model) | gradients:
        if x.kind == "activation":
            x.kind = "gradient"
    _label_copies(uses, schedule, state, entry_names)


def _uses(schedule: Schedule) -> Iterator[_Use]:
    for step, times in schedule.main.walk():
        if isinstance(step.op, RemoteLoad):
            yield _Use(step, (schedule.remote[step.op.buffer],), step.writes, times)
        elif isinstance(step.op, RemoteStore):
            data = tuple(x for x in step.reads if x.type.size > 1) or step.reads[-1:]  # Without the offset.
            yield _Use(step, data, (schedule.remote[step.op.buffer],), times)
        elif not step.blocks and (step.writes or step.op.effect):
            yield _Use(step, step.reads, step.writes, times)


def _name_remote_buffers(schedule: Schedule, program: Program) -> dict[tuple[int, int | None], str]:
    """Name each buffer for its variables, and return the variables' names by buffer and entry."""
    by_entry: dict[tuple[int, int | None], str] = {v.remote: name for name, v in program.variables.items() if v.remote}
    names = defaultdict(list)
    for (number, _), name in by_entry.items():
        names[number].append(name)
    for number, held in names.items():
        buffer = schedule.remote[number]
        buffer.name, buffer.kind, buffer.resident = _pattern(held), "weight", True
    return by_entry


def _pattern(names: list[str]) -> str:
    """Put a star where the names differ, as in "layer.*.weight"."""
    words = [re.findall(r"[0-9]+|[^\W\d]+|\W", name) for name in names]
    if len(set(map(len, words))) == 1:
        pattern = "".join(column[0] if len(set(column)) == 1 else "*" for column in zip(*words))
        if any(map(str.isalpha, pattern)) or len(names) == 1:
            return pattern
    return first_few(names, 1)


def _accumulators(
    uses: list[_Use], gradients: set[Buffer], variables: set[Buffer], loop_inputs: list[tuple[Buffer, Buffer]]
) -> dict[Buffer, Buffer]:
    """Find the tensors that gradients are added to more often than any other step reads them.

    Outside a loop each sum is a new buffer, so a tensor that starts as a filled or a remote one is followed from buffer
    to buffer. Return each of its buffers, with the first of them.
    """
    added: Counter[Buffer] = Counter()
    read: Counter[Buffer] = Counter()
    readers = Counter(x for use in uses for x in use.reads)
    passed = {carried: x for x, carried in loop_inputs if x.type == carried.type}
    firsts: dict[Buffer, Buffer] = {}

    def first_of(x: Buffer) -> Buffer | None:
        return firsts.get(x) or (first_of(passed[x]) if x in passed else None)

    for use in uses:
        op = use.step.op
        if isinstance(op, RemoteLoad) and use.reads[0] in variables:
            firsts.update(dict.fromkeys(use.writes, use.reads[0]))
            continue
        if not use.reads and not op.effect:
            firsts.update((y, y) for y in use.writes)
        for x in use.reads:
            first = first_of(x)
            adds = works_in_place(op) and any(other in gradients for other in use.reads if other is not x)
            if first and adds and use.writes[0].type == x.type and (x in passed or readers[x] == 1):
                firsts[use.writes[0]] = first
            elif x not in use.writes:
                read[first or x] = max(read[first or x], use.times)
                continue
            added[first or x] += adds * use.times
    found = {x for x, times in added.items() if times > max(read[x], 1)}
    return {x: first for x in (*found, *firsts, *passed) if (first := first_of(x) or x) in found}


def _feeding_the_model(uses: list[_Use], feeds: Edges, gradients: set[Buffer], variables: set[Buffer]) -> set[Buffer]:
    """Find the buffers whose values reach a product, the backward pass or an output without being stored as state."""
    ends = (
        x
        for use in uses
        if use.step.product or use.step.site.part == "backward" or isinstance(use.step.op, HostStore)
        for x in use.reads
        if x not in gradients
    )
    sources = {y: xs for y, xs in _reversed(feeds).items() if y not in variables}
    return _reached(ends, sources, lambda x: x not in gradients)


def _label_copies(
    uses: list[_Use], schedule: Schedule, state: set[Buffer], entry_names: Mapping[tuple[int, int | None], str]
) -> None:
    """Give a copy of state, on either side of a transfer, the kind and name of the original."""
    copies: dict[Buffer, list[Buffer]] = defaultdict(list)
    for x, carried in schedule.loop_inputs:
        if carried in state:
            copies[carried].append(x)
    exact: dict[Buffer, str] = {}
    for use in uses:
        op = use.step.op
        if len(use.reads) != 1 or len(use.writes) != 1:
            continue
        (x,), (y,) = use.reads, use.writes
        if isinstance(op, RemoteOp) and (name := entry_names.get((op.buffer, use.step.entry))):
            exact[y if isinstance(op, RemoteLoad) else x] = name
        if isinstance(op, RemoteStore) and y in state:
            copies[y].append(x)
        elif isinstance(op, (*_COPIES, RemoteStore)) or (isinstance(op, ReduceScatter) and x in state):
            copies[x].append(y)
    pending, labelled = [x for x in copies if x in state], set(state)
    while pending:
        x = pending.pop()
        for y in copies.get(x, ()):
            if y not in labelled and not y.resident:
                y.kind, y.name = x.kind, exact.get(y, x.name)
                labelled.add(y)
                pending.append(y)
    for use in uses:
        if isinstance(use.step.op, RemoteStore) and use.writes[0] not in labelled and use.reads:
            use.writes[0].name = f"{use.writes[0].name} ({use.reads[0].name.rpartition('/')[2]})"
            labelled.add(use.writes[0])
    for use in uses:
        op, step = use.step.op, use.step
        if isinstance(op, RemoteOp):
            step.subject = entry_names.get((op.buffer, step.entry), schedule.remote[op.buffer].name)
        elif len(use.reads) == 1 and use.reads[0] in labelled:
            step.subject = use.reads[0].name


def _reached(starts: Iterable[Buffer], edges: Edges, is_allowed: Callable[[Buffer], bool]) -> set[Buffer]:
    found = set(starts)
    pending = list(found)
    while pending:
        for y in edges.get(pending.pop(), ()):
            if y not in found and is_allowed(y):
                found.add(y)
                pending.append(y)
    return found


def _reversed(edges: Edges) -> Edges:
    reverse = defaultdict(list)
    for x, ys in edges.items():
        for y in ys:
            reverse[y].append(x)
    return reverse
