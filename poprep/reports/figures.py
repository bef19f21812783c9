"""An estimate as plain data. The table, the page and report.json all show these figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from ipusim.cost import Estimate
from ipusim.cost.memory import KINDS
from ipusim.cost.steps import Buffer
from ipusim.cost.traffic import Transfer
from ipusim.devices import describe_system
from ipusim.garbage import collector_paused
from ipusim.program import Branch, Program, Repeat
from ipusim.site import MAIN
from poprep.reports.advice import advice_for
from poprep.reports.wording import size
from poprep.session.protocol import FrontEnd

Figures = dict[str, Any]
LARGEST_TENSORS = 10


@collector_paused()
def figures_of(estimate: Estimate, program: Program, name: str, front_end: FrontEnd) -> Figures:
    """Return all that a report shows, as data that `json` can write."""
    placement, memory, timing, execution = estimate.placement, estimate.memory, estimate.timing, program.execution
    chip, stages = placement.system.chip, execution.pipeline_stages
    figures = {
        "name": name,
        "system": placement.system.name,
        "chip": chip.name,
        "system_description": describe_system(placement.system),
        "replicas": placement.replicas,
        "ipus_per_replica": placement.ipus_per_replica,
        "ranks": placement.ranks,
        "batches": execution.batches,
        "accumulation": execution.accumulation,
        "capacity_bytes": chip.memory_bytes,
        "variable_bytes": memory.variable_bytes,
        "peak_bytes": [ipu.peak_bytes for ipu in memory.ipus],
        "fits": all(ipu.peak_bytes <= chip.memory_bytes for ipu in memory.ipus),
        "remote_bytes": memory.remote_bytes,
        "remote_by_kind": {kind: memory.remote.get(kind, 0) for kind in KINDS},
        "collective_bytes": _total(estimate.traffic, "collective"),
        "copy_bytes": _total(estimate.traffic, "copy"),
        "host_traffic_bytes": _total(estimate.traffic, "host"),
        "remote_traffic_bytes": _total(estimate.traffic, "remote"),
        "link_bytes": _by_link(estimate.traffic),
        "flops": timing.flops,
        "step_seconds": timing.seconds,
        "batch_seconds": timing.seconds / execution.batches,
        "idle_share": timing.idle_share,
        "bound_by": timing.bound_by,
        "expected_step_seconds": estimate.expected.seconds,
        "expected_batch_seconds": estimate.expected.seconds / execution.batches,
        "pipeline": None,
        "ipus": [_ipu(estimate, ipu) for ipu in range(placement.ipus_per_replica)],
        "stashes": [_tensor(x) | {"ipu": x.ipu, "stage": x.stage, "entries": x.entries} for x in memory.stashes],
        "traffic": [_transfer(transfer) for transfer in estimate.traffic],
        "notes": list(_notes(estimate, program)),
        "advice": advice_for(program, estimate, front_end),
    }
    if estimate.micro_batches:
        cycles = estimate.micro_batches + stages - 1
        figures["pipeline"] = {
            "stages": stages,
            "micro_batches": estimate.micro_batches,
            "cycles": cycles,
            "ramp_share": (stages - 1) / cycles,
        }
    return figures


def _ipu(estimate: Estimate, index: int) -> Figures:
    memory, steps = estimate.memory.ipus[index], estimate.memory.steps
    step = steps[memory.peak_step] if steps else None
    return {
        "peak_by_kind": dict(zip(KINDS, memory.live[:, memory.peak_step].tolist())),
        "peak_at": step.site.describe(step.op.name) if step else "",
        "largest": [_tensor(x) for x in memory.at_peak[:LARGEST_TENSORS]],
        "seconds": estimate.timing.busy[index],
        "expected_seconds": estimate.expected.busy[index],
    }


def _tensor(x: Buffer) -> Figures:
    return {"name": x.name, "kind": x.kind, "type": str(x.type), "bytes": x.nbytes, "source": x.source}


def _transfer(transfer: Transfer) -> Figures:
    return {
        "category": transfer.category,
        "operation": transfer.operation,
        "name": transfer.subject,
        "ipu": transfer.ipu,
        "group_size": transfer.grouping.size if transfer.grouping else None,
        "times": transfer.times,
        "bytes": round(transfer.total),
        "link_bytes": _by_link([transfer]),
        "source": transfer.source,
    }


def _total(traffic: Iterable[Transfer], category: str) -> int:
    return round(sum(transfer.total for transfer in traffic if transfer.category == category))


def _by_link(traffic: Iterable[Transfer]) -> dict[str, int]:
    totals: dict[str, Fraction] = {}
    for transfer in traffic:
        for link, sent in transfer.links.items():
            totals[link] = totals.get(link, 0) + transfer.times * sent
    return {link: round(total) for link, total in totals.items()}


def _notes(estimate: Estimate, program: Program) -> Iterator[str]:
    """What a reader must know about this program's figures in particular."""
    system, memory = estimate.placement.system, estimate.memory
    chip = system.chip
    for index, ipu in enumerate(memory.ipus):
        if ipu.peak_bytes > chip.memory_bytes:
            yield f"IPU {index} is estimated to need {size(ipu.peak_bytes)}, but has {size(chip.memory_bytes)}."
    if memory.remote_bytes > (streaming := chip.streaming_bytes * estimate.placement.stride):
        needed = f"A replica needs {size(memory.remote_bytes)} of streaming memory"
        yield f"{needed}, but {system.name} gives it {size(streaming)}."
    ops = [instruction.op for instruction in program.entries[MAIN].region.walk()]
    found = Counter(type(op) for op in ops if isinstance(op, Branch) or (isinstance(op, Repeat) and op.conditional))
    if found[Branch]:
        yield "Each conditional is taken to run its branch with more work every time, so the real time can be lower."
    if found[Repeat]:
        yield "Loops that can stop early are taken to run to their limit, so the real time can be lower."
    if any(step.operand and step.operand.dtype.name == "bfloat16" for step in memory.steps):
        yield "No IPU has bfloat16. Its tensors are counted and timed as if they were float16."
    if program.execution.batch_serialisation > 1:
        yield "Batch serialisation is not modelled: short-lived activations would be smaller than shown."
