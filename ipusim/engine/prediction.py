"""Which replicas will share each value, worked out before anything runs.

A prediction may say that rows differ when they turn out equal, never the reverse.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import reduce

from ipusim.engine.exchange import result_sharing
from ipusim.engine.rows import Sharing
from ipusim.engine.team import Team
from ipusim.ops.collective import Collective
from ipusim.ops.creation import ReplicaIndex
from ipusim.ops.transfer import HostLoad, HostStore, RemoteLoad
from ipusim.program import Branch, Instruction, Region, Repeat, Slot


def predict(
    instructions: Iterable[Instruction], known: dict[Slot, Sharing], team: Team, shared_streams: Container[str]
) -> None:
    """Add the sharing of every output to `known`, and of every value in a nested region."""
    for instruction in instructions:
        inputs = [known[x] for x in instruction.inputs]
        known.update(zip(instruction.outputs, _outputs(instruction, inputs, known, team, shared_streams), strict=True))


def _outputs(
    instruction: Instruction,
    inputs: list[Sharing],
    known: dict[Slot, Sharing],
    team: Team,
    shared_streams: Container[str],
) -> list[Sharing]:
    def results(region: Region, arguments: Sequence[Sharing]) -> list[Sharing]:
        known.update(zip(region.parameters, arguments))
        predict(region.instructions, known, team, shared_streams)
        return [known[x] for x in region.results]

    match op := instruction.op:
        case ReplicaIndex() | RemoteLoad():
            return [team.distinct]
        case HostLoad():
            return [inputs[0] if op.stream in shared_streams else team.distinct, inputs[0]]
        case HostStore():
            return [inputs[1]]
        case Collective():
            return [result_sharing(op, inputs[0], team)]
        case Branch():
            sides = zip(results(op.then, inputs[1:]), results(op.otherwise, inputs[1:]))
            return [inputs[0].join(a).join(b) for a, b in sides]
        case Repeat():
            carried, fixed = inputs[: len(op.body.results)], inputs[len(op.body.results) :]
            while True:  # Each pass can only split rows, so this reaches a fixed point.
                stop = carried[0] if op.conditional else team.same
                after = [old.join(new).join(stop) for old, new in zip(carried, results(op.body, carried + fixed))]
                if [x.count for x in after] == [x.count for x in carried]:
                    return carried
                carried = after
    return [reduce(Sharing.join, inputs, team.same)] * len(instruction.outputs)
