"""Whether a Program fits in whole IPUs."""

from __future__ import annotations

from dataclasses import dataclass

from ipusim.cost import device_schedule, measure_memory, most_bytes
from ipusim.cost.steps import Buffer
from ipusim.devices import Chip
from ipusim.program import Program
from poprep.reports.remedies import spelling
from poprep.reports.wording import printable, size
from poprep.session.protocol import FrontEnd

_NAMED_TENSORS = 5
_CHANGES = {
    "place_weights": "shard weights over replicas or keep them off chip",
    "float16": "store weights in float16",
    "place_state": "shard optimizer state or keep it off chip",
    "place_accumulators": "shard accumulators or keep them off chip",
    "free_constants": "make large constants variables, which can be kept off chip",
    "recompute": "recompute activations",
    "accumulate": "use a smaller micro-batch with more gradient accumulation",
    "spread": "spread the model over more IPUs",
}
_REMEDIES = {
    "weight": ["place_weights", "float16"],
    "optimizer_state": ["place_state"],
    "accumulator": ["place_accumulators"],
    "constant": ["free_constants"],
    "stash": ["recompute", "accumulate"],
    "activation": ["recompute", "accumulate"],
    "gradient": ["accumulate"],
}


@dataclass(frozen=True)
class Excess:
    """An IPU's need for more memory than it has."""

    message: str
    is_certain: bool
    """Variables and constants alone are too large, so no schedule could make the program fit."""


def find_excess(program: Program, chip: Chip, front_end: FrontEnd = "popart") -> Excess | None:
    """Describe the IPU that is furthest over its memory, if any is."""
    capacity = chip.memory_bytes
    if most_bytes(program) <= capacity:
        return None
    ipus = list(enumerate(measure_memory(device_schedule(program)).ipus))
    has = f"a {chip.name} IPU has {size(capacity)} ({capacity:,} bytes)"
    index, ipu = max(ipus, key=lambda entry: entry[1].state_bytes)
    if ipu.state_bytes > capacity:
        needs = f"{size(ipu.state_bytes)} ({ipu.state_bytes:,} bytes)"
        problem = f"Out of memory: the variables and constants on IPU {index} alone take {needs}, but {has}."
        return Excess(f"{problem} {_advice(ipu.state, front_end)}", is_certain=True)
    index, ipu = max(ipus, key=lambda entry: entry[1].peak_bytes)
    if ipu.peak_bytes > capacity:
        problem = (
            f"The program may run out of memory on hardware: its estimated peak on IPU {index} is "
            f"{size(ipu.peak_bytes)}, but {has}."
        )
        return Excess(f"{problem} {_advice(ipu.at_peak, front_end)}", is_certain=False)
    return None


def _advice(tensors: list[Buffer], front_end: FrontEnd) -> str:
    """Name the largest of the tensors, and the options for each kind that takes a tenth of their bytes or more."""
    largest = ", ".join(f"'{printable(x.name)}' ({x.type}, {size(x.nbytes)})" for x in tensors[:_NAMED_TENSORS])
    total = sum(x.nbytes for x in tensors)
    kinds = (kind for kind in _REMEDIES if 10 * sum(x.nbytes for x in tensors if x.kind == kind) >= total)
    changes = dict.fromkeys([*(change for kind in kinds for change in _REMEDIES[kind]), "spread"])
    remedies = (f"{_CHANGES[change]} ({spelling(change, front_end)})" for change in changes)
    return f"The largest tensors are {largest}. You could: {'; '.join(remedies)}. poprep.report(session) has more."
