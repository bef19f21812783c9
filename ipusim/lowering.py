"""Graph to Program: inline calls, keep loops and branches, and remove aliasing.

Nodes are visited in schedule order. Each tensor names a place: a cell, which holds one slot at a time, or a view of
other places. A write gives a cell a new slot, and a write through a view becomes new values of its bases.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import ipusim.ops  # noqa: F401  # Registers every op.
from ipusim.errors import popart_exception
from ipusim.garbage import collector_paused
from ipusim.graph import Graph, Ir, Node, Tensor
from ipusim.op import Composite, Op, as_tuple, emitting
from ipusim.ops.control import Call, If, Loop, subgraphs
from ipusim.ops.creation import Full
from ipusim.ops.random import DeriveSeed, StochasticRound
from ipusim.ops.transfer import StreamOp
from ipusim.program import Branch, Entry, Instruction, Literal, Program, Region, Repeat, Slot
from ipusim.site import MAIN, Site
from ipusim.types import FLOAT32, HALVES, TensorType

MAX_NESTING = 120
"""Lowering, autodiff and storage recurse through nested graphs, within Python's default limit of 1,000 frames."""
_REGION_LEVELS = 3
"""How many levels of nesting a loop or a branch counts for. Unlike a call, it is still there in the Program."""
MAX_CHAINED_VIEWS = 1000
"""Each write through a chain adds an op for every view in it."""
MAX_INLINED_OPS = 10_000_000
"""A program of this size already takes minutes and gigabytes to compile."""

CURSOR = TensorType((), np.int64)
_INHERITED = {"ipu": None, "stage": None, "phase": None, "part": "forward", "recompute": False, "module": ""}


@dataclass(eq=False)
class _Cell:
    type: TensorType
    name: str
    scope: _Scope | None = None
    """Where it was made. State and stream cursors belong to no scope."""


@dataclass(eq=False)
class _View:
    op: Op
    bases: list[_Cell | _View]
    name: str

    def __post_init__(self) -> None:
        views = [base for base in self.bases if isinstance(base, _View)]
        self.depth: int = 1 + max((view.depth for view in views), default=0)
        self.visits: int = 1 + sum(view.visits for view in views)
        """How many views a write goes through. One that is reached along two paths counts twice."""
        if self.depth > MAX_CHAINED_VIEWS or self.visits > MAX_INLINED_OPS:
            raise popart_exception(
                f"'{self.name}' ends a chain of {self.depth} views, and writing to it takes {self.visits:,} ops. The "
                f"limits are {MAX_CHAINED_VIEWS} and {MAX_INLINED_OPS:,}. Break the chain with an op that copies, such "
                "as `reshape` in place of `reshape_`."
            )


_Place = _Cell | _View
_Frame = ChainMap[Tensor, _Place]


@collector_paused()
def lower(ir: Ir) -> Program:
    """Return a Program with one entry for each `Site.entry` in the main graph, and always a main one."""
    check_nesting(ir.main)
    lowering = _Lowering(ir)
    schedule = ir.main.schedule()
    entries = {
        name: lowering.entry([node for node in schedule if node.site.entry == name])
        for name in dict.fromkeys([MAIN, *(node.site.entry for node in schedule)])
    }
    variables = {tensor.id: tensor.variable for tensor in ir.tensors.values() if tensor.variable}
    return Program(ir.replicas, entries, variables, dict(ir.streams), dict(ir.buffers), lowering.constants, ir.numerics)


def check_nesting(root: Graph) -> None:
    """Refuse a graph that calls itself, nests too deeply, or would be too large with its calls inlined."""
    measured: dict[Graph, tuple[int, int]] = {}

    def measure(graph: Graph, callers: tuple[Graph, ...], level: int) -> tuple[int, int]:
        """Return how many levels lie below `graph`, and how many ops it has once they are inlined."""
        if graph in callers:
            raise popart_exception(f"Graph '{graph.name}' calls itself. Use a loop instead of recursion.")
        if graph not in measured and level <= MAX_NESTING:
            depth, size = 0, len(graph.nodes)
            for node in graph.nodes:
                for inner in _graphs_run_by(node.op):
                    step = 1 if isinstance(node.op, Call) else _REGION_LEVELS
                    below, ops = measure(inner, (*callers, graph), level + step)
                    depth, size = max(depth, below + step), size + ops
            measured[graph] = depth, size
        if graph not in measured or level + measured[graph][0] > MAX_NESTING:
            raise popart_exception(
                f"Graphs can nest {MAX_NESTING} deep, where a loop or a branch counts as {_REGION_LEVELS} calls, but "
                f"those around '{graph.name}' go deeper. Build the inner graphs' ops directly into their callers."
            )
        if measured[graph][1] > MAX_INLINED_OPS:
            raise popart_exception(
                f"With its calls inlined, graph '{graph.name or 'main'}' has {measured[graph][1]:,} ops, and the "
                f"limit is {MAX_INLINED_OPS:,}. Replace repeated calls with a loop, whose body counts once."
            )
        return measured[graph]

    measure(root, (), 0)


def _graphs_run_by(op: Op) -> list[Graph]:
    """PopXL's `repeat` wraps the user's graph in a body of one call, which does not count as another level."""
    if isinstance(op, Loop) and len(op.body.nodes) == 1 and isinstance(only := next(iter(op.body.nodes)).op, Call):
        return [only.callee]
    return subgraphs(op) if isinstance(op, Call | Loop | If) else []


class _Scope:
    """One region under construction. Outer cells that it touches become its parameters."""

    def __init__(self, lowering: _Lowering, site: Site) -> None:
        self.lowering, self.ir = lowering, lowering.ir
        self.site = site
        self.instructions: list[Instruction] = []
        self.captured: dict[_Cell, Slot] = {}
        self.current: dict[_Cell, Slot] = {}
        self.viewed: dict[_View, tuple[list[Slot], Slot]] = {}
        """Each view's last value, after the values of its bases that gave it."""
        self.fresh: set[_View] = set()
        """The views that have been read since the last write."""
        self.literals: dict[str, Slot] = {}
        self.has_rounded = False

    def append(self, op: Op, inputs: Sequence[Slot], types: Sequence[TensorType]) -> tuple[Slot, ...]:
        outputs = tuple(map(Slot, types))
        self.instructions.append(Instruction(op, tuple(inputs), outputs, self.site))
        return outputs

    def emit(self, op: Op, inputs: Sequence[Slot], types: Sequence[TensorType] = ()) -> tuple[Slot, ...]:
        """`types` are those of the results, if they are known."""
        if isinstance(op, Composite):
            with emitting(self):
                return as_tuple(op.expand(*inputs))
        types = types or op.output_types([x.type for x in inputs])
        if isinstance(op, StreamOp):
            cursor = self.lowering.cursor(op.stream)
            *outputs, advanced = self.append(op, [*inputs, self.read(cursor)], [*types, CURSOR])
            self.write(cursor, advanced)
            return tuple(outputs)
        if self.lowering.rounding_state is None or op.exact or all(t.dtype not in HALVES for t in types):
            return self.append(op, inputs, types)
        unrounded = self.append(op, inputs, [t.with_dtype(FLOAT32) if t.dtype in HALVES else t for t in types])
        return tuple(self._round_stochastically(x, t) if t.dtype in HALVES else x for x, t in zip(unrounded, types))

    def constant(self, data: np.ndarray, key: str | None = None) -> Slot:
        key = key or self.lowering.ir.unique_name(f"literal:{next(self.lowering.numbers)}")
        if key not in self.literals:
            self.lowering.constants[key] = data
            (self.literals[key],) = self.append(Literal(key), [], [TensorType(data.shape, data.dtype)])
        return self.literals[key]

    def cell(self, value: Slot, tensor: Tensor) -> _Cell:
        cell = _Cell(value.type, tensor.id, self)
        self.write(cell, value)
        value.aliases += tensor.aliases
        return cell

    def read(self, place: _Place) -> Slot:
        if isinstance(place, _View):
            self._refresh(place)
            return self.viewed[place][1]
        if place not in self.current:
            self.current[place] = self.captured[place] = Slot(place.type, place.name)
        return self.current[place]

    def write(self, place: _Place, value: Slot) -> None:
        pending = [(place, value)]
        while pending:
            place, value = pending.pop()
            if isinstance(place, _View):
                with emitting(self):
                    updated = as_tuple(place.op.write_back(value, *map(self.read, place.bases)))
                pending += reversed(list(zip(place.bases, updated, strict=True)))
                continue
            if place.scope is not self:
                self.read(place)  # A loop that never runs, or the other branch, passes the old value on.
            value.add_name(place.name)
            self.current[place] = value
            self.fresh.clear()

    def finish(self) -> list[_Cell]:
        """Return the outer cells that were written."""
        if self.has_rounded and (state := self.lowering.rounding_state):
            self.write(state, *self.emit(DeriveSeed(0), [self.read(state)]))
        return [cell for cell, first in self.captured.items() if self.current[cell] is not first]

    def region(self, parameters: Sequence[_Cell], results: Sequence[Slot]) -> Region:
        slots = (self.captured.get(cell) or Slot(cell.type, cell.name) for cell in parameters)
        return Region(tuple(slots), tuple(self.instructions), tuple(results))

    def _refresh(self, view: _View) -> None:
        """Compute `view` again if a base has changed. Chains of views can be too long to recurse through."""
        pending = [view]
        while pending:
            view = pending.pop()
            if view in self.fresh:
                continue
            if stale := [base for base in view.bases if isinstance(base, _View) and base not in self.fresh]:
                pending += [view, *reversed(stale)]
                continue
            bases = [self.read(base) for base in view.bases]
            if view not in self.viewed or self.viewed[view][0] != bases:
                (value,) = self.emit(view.op, bases)
                value.add_name(view.name)
                self.viewed[view] = bases, value
            self.fresh.add(view)

    def _round_stochastically(self, x: Slot, type: TensorType) -> Slot:
        assert self.lowering.rounding_state is not None
        self.has_rounded = True
        op = StochasticRound(next(self.lowering.numbers), type.dtype)
        return self.append(op, [x, self.read(self.lowering.rounding_state)], [type])[0]


class _Lowering:
    def __init__(self, ir: Ir) -> None:
        self.ir = ir
        self.constants: dict[str, np.ndarray] = {}
        self.numbers = itertools.count(1)
        self.cursors: dict[str, _Cell] = {}
        self.ordinals: dict[Node, tuple[int, int]] = {}
        # A tensor that one entry makes and another uses is state, like a variable.
        self.state: dict[Tensor, _Place] = {
            tensor: _Cell(tensor.type, tensor.id)
            for tensor in ir.tensors.values()
            if tensor.variable or (tensor.graph is ir.main and _crosses_entries(tensor))
        }
        name = ir.numerics.rounding_state
        self.rounding_state = self.state[ir.tensors[name]] if name else None

    def cursor(self, stream: str) -> _Cell:
        return self.cursors.setdefault(stream, _Cell(CURSOR, f"cursor of {stream}"))

    def entry(self, nodes: list[Node]) -> Entry:
        scope = _Scope(self, Site())
        for stream in self.ir.streams:  # Every run starts at the front of the host's arrays.
            (scope.current[self.cursor(stream)],) = scope.emit(Full(CURSOR, 0), [])
        frame: _Frame = ChainMap({}, self.state)
        for node in nodes:
            self._node(node, scope, frame, Site())
        written = scope.finish()
        region = scope.region(list(scope.captured), [scope.current[cell] for cell in written])
        return Entry(region, tuple(cell.name for cell in scope.captured), tuple(cell.name for cell in written))

    def _place(self, tensor: Tensor, scope: _Scope, frame: _Frame) -> _Place:
        for known in frame.maps:  # A ChainMap's own lookup raises an exception for each map that lacks the key.
            if place := known.get(tensor):
                return place
        if tensor.data is None:
            raise popart_exception(
                f"Tensor '{tensor.id}' of graph '{tensor.graph.name}' is used where it has no value. "
                "Pass it to the subgraph as an input."
            )
        frame[tensor] = scope.cell(scope.constant(tensor.data, tensor.id), tensor)
        return frame[tensor]

    def _node(self, node: Node, scope: _Scope, frame: _Frame, caller: Site, is_called: bool = False) -> None:
        scope.site = site = _inherit(node.site, caller, is_called).called_from(caller)
        places = [self._place(tensor, scope, frame) for tensor in node.inputs]
        op, outputs = node.op, node.outputs
        if node.is_view:
            frame[outputs[0]] = view = _View(op, places, outputs[0].id)
            if outputs[0] in self.state:
                scope.write(self.state[outputs[0]], scope.read(view))
            return
        if isinstance(op, Call):
            arguments = self._arguments(op.callee, places, node.modified, scope)
            results = self._inline(op.callee, arguments, scope, frame, self._numbered(node, op.callee, site), True)
            scope.site = site
        elif isinstance(op, Loop):
            results = self._loop(op, node.modified, places, scope, frame)
        elif isinstance(op, If):
            results = self._branch(op, places, scope, frame)
        else:
            inputs = [scope.read(place) for place in places]
            is_as_built = node.writes is None and all(x.type is y.type for x, y in zip(inputs, node.inputs))
            results = list(scope.emit(op, inputs, [y.type for y in outputs] if is_as_built else ()))
        for index, (tensor, value) in enumerate(zip(outputs, results, strict=True)):
            if tensor in self.state:
                scope.write(self.state[tensor], value)
            if index == 0 and node.writes is not None:
                scope.write(places[node.writes], value)
                value.add_name(tensor.id)
                frame[tensor] = places[node.writes]
            elif tensor not in self.state:
                frame[tensor] = scope.cell(value, tensor)

    def _numbered(self, call: Node, callee: Graph, site: Site) -> Site:
        """If one line calls a graph several times, as a Python loop over layers does, say which call this is."""
        if call not in self.ordinals:
            by_line: dict[tuple[Graph, str], list[Node]] = {}
            for node in (node for node in callee.calls if node in node.graph.nodes):
                by_line.setdefault((node.graph, node.site.source), []).append(node)
            for nodes in by_line.values():
                self.ordinals |= {node: (number, len(nodes)) for number, node in enumerate(nodes, 1)}
        number, count = self.ordinals.setdefault(call, (1, 1))
        return replace(site, source=f"{site.source} (call {number} of {count})") if count > 1 and site.source else site

    @staticmethod
    def _arguments(graph: Graph, places: Sequence[_Place], modified: Collection[int], scope: _Scope) -> list[_Place]:
        """Copy each argument, unless the subgraph's writes to it must reach the caller."""
        return [
            place if index in modified or tensor in graph.by_ref else scope.cell(scope.read(place), tensor)
            for index, (tensor, place) in enumerate(zip(graph.inputs, places, strict=True))
        ]

    def _inline(
        self, graph: Graph, arguments: list[_Place], scope: _Scope, outer: _Frame, site: Site, is_call: bool = False
    ) -> list[Slot]:
        frame = outer.new_child(dict(zip(graph.inputs, arguments)))
        for node in graph.schedule():
            self._node(node, scope, frame, site, is_call)
        scope.site = site
        return [scope.read(self._place(tensor, scope, frame)) for tensor in graph.outputs]

    def _loop(
        self, op: Loop, modified: Collection[int], places: list[_Place], scope: _Scope, frame: _Frame
    ) -> list[Slot]:
        body, inner = op.body, _Scope(self, scope.site)
        carried = [scope.cell(scope.read(place), x) for place, x in zip(places, body.inputs[: len(body.outputs)])]
        for cell in carried:  # Captured first, so that a loop's condition is its first parameter.
            inner.read(cell)
        arguments = self._arguments(body, [*carried, *places[len(carried) :]], modified, inner)
        results = self._inline(body, arguments, inner, frame, scope.site)
        for index, (cell, value) in enumerate(zip(carried, results)):
            if arguments[index] is cell:
                inner.write(places[index], inner.read(cell))
            inner.write(cell, value)
        changing = list(dict.fromkeys([*carried[: op.conditional], *inner.finish()]))
        parameters = list(dict.fromkeys([*changing, *inner.captured]))
        region = inner.region(parameters, [inner.current[cell] for cell in changing])
        repeat = Repeat(region, op.count, op.conditional)
        outputs = scope.append(repeat, [scope.read(cell) for cell in parameters], [cell.type for cell in changing])
        for cell, value in zip(changing, outputs):
            scope.write(cell, value)
        return [scope.read(cell) for cell in carried]

    def _branch(self, op: If, places: list[_Place], scope: _Scope, frame: _Frame) -> list[Slot]:
        split = 1 + len(op.then.inputs)
        sides = []
        for graph, given in ((op.then, places[1:split]), (op.otherwise, places[split:])):
            inner = _Scope(self, scope.site)
            results = self._inline(graph, self._arguments(graph, given, set(), inner), inner, frame, scope.site)
            sides.append((inner, results, inner.finish()))
        written = list(dict.fromkeys(cell for _, _, cells in sides for cell in cells))
        parameters = list(dict.fromkeys(cell for inner, _, _ in sides for cell in inner.captured))
        then, otherwise = (
            inner.region(parameters, [*map(inner.read, written), *results]) for inner, results, _ in sides
        )
        inputs = [scope.read(place) for place in (places[0], *parameters)]
        outputs = scope.append(Branch(then, otherwise), inputs, [x.type for x in then.results])
        for cell, value in zip(written, outputs):
            scope.write(cell, value)
        return list(outputs[len(written) :])


def _crosses_entries(tensor: Tensor) -> bool:
    producer = tensor.producer
    return producer is not None and any(
        node.graph is tensor.graph and node.site.entry != producer.site.entry for node in tensor.consumers
    )


def _inherit(site: Site, caller: Site, is_called: bool) -> Site:
    """An op of a subgraph runs where its call does, unless it says otherwise."""
    taken = {field: value for field, value in _set_fields(caller) if getattr(site, field) == _INHERITED[field]}
    if is_called and site.module and caller.module:
        taken["module"] = f"{caller.module}/{site.module}"
    return site.changed(**taken) if taken else site


def _set_fields(site: Site) -> list[tuple[str, Any]]:
    fields = vars(site)
    return [(field, fields[field]) for field, unset in _INHERITED.items() if fields[field] != unset]
