"""From a Program's values, each assigned once, back to buffers: views and updates in place take no memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ipusim.cost.idioms import as_on_device
from ipusim.cost.products import product_of
from ipusim.cost.steps import Buffer, DeviceStep, Kind, Repetition, Schedule, works_in_place
from ipusim.lowering import CURSOR
from ipusim.ops.across_ipus import IpuAllReduce
from ipusim.ops.collective import AllGather, Collective
from ipusim.ops.elementwise import Elementwise
from ipusim.ops.ranges import CheckRange
from ipusim.ops.shape import Assign, BroadcastTo, Reshape, Transpose
from ipusim.ops.slicing import Concat, Slice
from ipusim.ops.transfer import IpuCopy, RemoteOp
from ipusim.program import Branch, Instruction, Literal, Program, Region, Repeat, Slot
from ipusim.site import MAIN, Site

_VIEWS = (Reshape, Transpose, BroadcastTo, Slice, Concat, CheckRange)
_KINDS: dict[str, Kind] = {"weight": "weight", "optimizer_state": "optimizer_state", "accumulator": "accumulator"}

Bases = tuple[Buffer, ...]
"""The buffers that a value is in, or can be worked out from at no cost in memory."""


def assign_buffers(program: Program) -> Schedule:
    """Return the main entry's steps in the Program's order."""
    entry, shards = program.entries[MAIN], dict(program.execution.accumulator_shards)
    state = {
        name: Buffer(name, v.type, _KINDS.get(v.role, "other_state"), v.ipu, resident=True, off_chip=v.off_chip)
        for name, v in program.variables.items()
        if not v.remote
    }
    for name, count in shards.items():
        state[name].shards = count
    for name, slot in zip(entry.reads, entry.region.parameters):  # Another entry may have loaded it, as a shard is.
        state.setdefault(name, Buffer(name, slot.type, "weight", resident=True))
    assignment = _Assignment(state, frozenset(program.execution.stale_weights), program.constants)
    main = assignment.block(entry.region, [(state[x],) for x in entry.reads], [state[x] for x in entry.writes])
    remote = {
        number: Buffer(f"remote buffer {number}", x.type, "activation", off_chip=True, entries=x.entries)
        for number, x in program.buffers.items()
    }
    return Schedule(main, [*state.values(), *assignment.constants.values()], [], remote, assignment.loop_inputs)


class _Assignment:
    def __init__(self, state: dict[str, Buffer], stale: frozenset[str], data: Mapping[str, np.ndarray]) -> None:
        self.lasting = dict(state)
        """State, and what the enclosing loops carry. A value that was written in place has the same name."""
        self.stale = stale
        self.data = data
        self.loop_inputs: list[tuple[Buffer, Buffer]] = []
        self.constants: dict[str, Buffer] = {}
        self.values: dict[Slot, Bases] = {}
        self.homes: dict[Slot, Buffer] = {}
        """For the results of regions, the buffer that they end up in."""
        self.gathers: dict[Buffer, DeviceStep] = {}

    def block(self, region: Region, arguments: Sequence[Bases], homes: Sequence[Buffer | None]) -> Repetition:
        region = as_on_device(region)
        self.values.update(zip(region.parameters, arguments))
        results = [(slot, home) for slot, home in zip(region.results, homes) if home]
        self.homes.update(results)
        fused = _fused_values(region)
        self._follow_updates(region, results, fused)
        steps = [step for instruction in region.instructions for step in self._steps(instruction, fused)]
        site = steps[-1].site if steps else Site()
        moves = (_move(self.values[x], home, site) for x, home in results if self.values[x] != (home,))
        return Repetition([*steps, *moves])

    def _follow_updates(self, region: Region, results: list[tuple[Slot, Buffer]], fused: set[Slot]) -> None:
        """Where a chain of ops leads from a buffer's old value to its new one, each of them can work in place."""
        sources: dict[Slot, list[Slot]] = {}
        operands: dict[Instruction, list[Slot]] = {}
        for instruction in region.instructions:
            stored = list(dict.fromkeys(source for x in instruction.inputs for source in sources.get(x, [x])))
            if fused.isdisjoint(instruction.outputs):
                operands[instruction] = stored
            else:
                sources[instruction.outputs[0]] = stored
        last_reader = {x: instruction for instruction, inputs in operands.items() for x in inputs}
        earlier = {
            instruction.outputs[0]: x
            for instruction, inputs in operands.items()
            if works_in_place(instruction.op)
            for x in reversed(inputs)
            if x.type.nbytes == instruction.outputs[0].type.nbytes and last_reader[x] is instruction
        }
        for slot, home in results:
            chain = []
            while slot in earlier:
                chain.append(slot)
                slot = earlier[slot]
            if self.values.get(slot) == (home,):
                self.homes.update(dict.fromkeys(chain, home))

    def _steps(self, instruction: Instruction, fused: set[Slot]) -> list[DeviceStep]:
        op, site, outputs = instruction.op, instruction.site, instruction.outputs
        if isinstance(op, Literal):
            constant = Buffer(op.key, outputs[0].type, "constant", resident=True)
            self.values[outputs[0]] = (self.constants.setdefault(op.key, constant),)
            return []
        if isinstance(op, Repeat):
            return [self._loop(instruction, op)]
        if isinstance(op, Branch):
            return [self._branch(instruction, op)]
        if isinstance(op, IpuAllReduce):
            members = zip(op.ipus, instruction.inputs, outputs)
            return [self._step(Instruction(op, (x,), (y,), replace(site, ipu=ipu))) for ipu, x, y in members]
        if isinstance(op, _VIEWS):
            return self._view(instruction)
        if not fused.isdisjoint(outputs) and not self._home(outputs[0]):
            self.values[outputs[0]] = reads = self._bases(instruction.inputs)
            flops = op.flops([x.type for x in instruction.inputs], [outputs[0].type])
            return [DeviceStep(op, site, reads, (), outputs[0].type, outputs[0].name, flops)]
        return [self._step(instruction)]

    def _view(self, instruction: Instruction) -> list[DeviceStep]:
        (view,), bases = instruction.outputs, self._bases(instruction.inputs)
        home = self._home(view)
        self.values[view] = (home,) if home else bases
        for base in bases:
            if home and base in self.gathers:  # An updated shard has no name that a user would know.
                self.gathers[base].subject = home.name
            base.off_chip |= instruction.site.off_chip and base.kind == "activation" and not base.carried
        return [_move(bases, home, instruction.site)] if home and bases != (home,) else []

    def _step(self, instruction: Instruction) -> DeviceStep:
        op, site = instruction.op, instruction.site
        inputs, outputs = ([x for x in xs if x.type != CURSOR] for xs in (instruction.inputs, instruction.outputs))
        step = DeviceStep(op, site, self._bases(inputs), ())
        kind: Kind = "activation" if site.part == "forward" else "gradient"
        if isinstance(op, AllGather) and [x.kind for x in step.reads] == ["weight"]:
            kind = "weight"
        follows_source = isinstance(op, IpuCopy) and any(x.off_chip for x in step.reads)
        off_chip = kind == "activation" and (site.off_chip or follows_source)
        step.writes = tuple(
            self._home(y) or Buffer(y.name or op.name, y.type, kind, step.ipu, site.source, off_chip=off_chip)
            for y in outputs
        )
        self.values.update(dict.fromkeys(instruction.outputs, ()))
        self.values.update((y, (buffer,)) for y, buffer in zip(outputs, step.writes))
        if isinstance(op, AllGather):
            self.gathers[step.writes[0]] = step
        if operands := [*inputs, *outputs]:
            # An op with an effect but no arithmetic is a transfer, and its data comes after any offset.
            operand = operands[-1] if op.effect and not isinstance(op, Collective) else operands[0]
            step.operand, step.subject = operand.type, operand.name
        if isinstance(op, RemoteOp):
            step.entry = self._number(inputs[0])
        if not isinstance(op, Collective | IpuAllReduce):
            types = [x.type for x in inputs], [y.type for y in outputs]
            step.flops, step.product = op.flops(*types), product_of(op, *types)
        if not op.writes_part:
            step.memory_traffic = sum(x.type.nbytes for x in (operands if step.flops else outputs))
        return step

    def _loop(self, instruction: Instruction, op: Repeat) -> DeviceStep:
        arguments = [self.values[x] for x in instruction.inputs]
        step, outer = DeviceStep(op, instruction.site, (), ()), dict(self.lasting)
        homes: list[Buffer | None] = []
        for index, (parameter, y) in enumerate(zip(op.body.parameters, instruction.outputs)):
            if y.type == CURSOR or parameter.name in self.stale:
                homes.append(None)
                arguments[index] = tuple(x for x in arguments[index] if x.resident)
            else:
                home = self._home(y) or self._passed_on(parameter.name, y, instruction.site)
                if arguments[index] != (home,):
                    step.reads, step.writes = (*step.reads, *arguments[index]), (*step.writes, home)
                    self.loop_inputs += ((x, home) for x in arguments[index])
                homes.append(home)
                self.lasting[parameter.name], arguments[index] = home, (home,)
            self.values[y] = arguments[index]
        step.blocks = (replace(self.block(op.body, arguments, homes), count=op.count),)
        self.lasting = outer
        return step

    def _branch(self, instruction: Instruction, op: Branch) -> DeviceStep:
        condition, *arguments = (self.values[x] for x in instruction.inputs)
        homes = [
            None if y.type == CURSOR else self._home(y) or self._passed_on(y.name, y, instruction.site)
            for y in instruction.outputs
        ]
        self.values.update((y, (home,) if home else ()) for y, home in zip(instruction.outputs, homes))
        blocks = tuple(self.block(region, arguments, homes) for region in (op.then, op.otherwise))
        # The condition is not known, so the branch with more work is taken to run. Memory must hold either.
        min(blocks, key=_work).count = 0
        return DeviceStep(op, instruction.site, condition, (), blocks=blocks)

    @staticmethod
    def _passed_on(name: str, slot: Slot, site: Site) -> Buffer:
        return Buffer(name, slot.type, "activation", source=site.source, carried=True)

    def _home(self, slot: Slot) -> Buffer | None:
        named = self.lasting.get(slot.name)
        return self.homes.get(slot) or (named if named and named.type.nbytes == slot.type.nbytes else None)

    def _number(self, slot: Slot) -> int | None:
        """Return the slot's value if it is a constant integer."""
        match self.values[slot]:
            case (x,) if x.kind == "constant" and x.type.size == 1:
                return int(self.data[x.name].item())
        return None

    def _bases(self, slots: Iterable[Slot]) -> Bases:
        return tuple(dict.fromkeys(base for slot in slots for base in self.values[slot]))


def _fused_values(region: Region) -> set[Slot]:
    """Find the values that a device never stores, because they lie inside what it runs as one elementwise op.

    That is an optimizer's update, or the chain of float32 ops that one call such as `accumulate_mean_` became.
    """
    groups: dict[Instruction, int | str] = {}
    for number, (site, run) in enumerate(itertools.groupby(region.instructions, key=lambda i: i.site)):
        if site.part == "update" or site.name or site.source:
            chain = (i for i in run if isinstance(i.op, Elementwise) and i.outputs[0].type.size > 1)
            groups.update(dict.fromkeys(chain, "update" if site.part == "update" else number))
    made = {instruction.outputs[0]: group for instruction, group in groups.items()}
    stored = {x for i in region.instructions for x in i.inputs if groups.get(i) != made.get(x)}
    return made.keys() - stored - set(region.results)


def _move(bases: Bases, home: Buffer, site: Site) -> DeviceStep:
    return DeviceStep(Assign(), site, bases, (home,))


def _work(block: Repetition) -> int:
    return sum(times * (step.flops + (step.operand.nbytes if step.operand else 0)) for step, times in block.walk())
