"""Dead code removal."""

from __future__ import annotations

from dataclasses import replace

from ipusim.program import Region


def prune(region: Region) -> Region:
    """Keep only the instructions that a result or an effect depends on."""
    live, kept = set(region.results), []
    for instruction in reversed(region.instructions):
        if not live.isdisjoint(instruction.outputs) or any(inner.op.effect for inner in instruction.walk()):
            live.update(instruction.inputs)
            kept.append(instruction)
    return replace(region, instructions=tuple(reversed(kept)))
