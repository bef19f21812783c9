"""The whole cost model, from a Program to its figures."""

from __future__ import annotations

from dataclasses import dataclass

from ipusim.cost.buffers import assign_buffers
from ipusim.cost.memory import Memory, measure_memory
from ipusim.cost.ordering import accumulate_early, add_stashes, find_pipeline, sort_by_stage_and_phase
from ipusim.cost.recomputing import recompute
from ipusim.cost.residence import gather_in_each_phase, scatter_into_accumulators, stream_off_chip
from ipusim.cost.steps import Schedule
from ipusim.cost.timing import Timing, measure_time
from ipusim.cost.traffic import Transfer, measure_traffic, transfer_of
from ipusim.devices import Placement, System, default_system, replica_stride
from ipusim.program import Program


@dataclass(frozen=True)
class Estimate:
    """For one replica in one run of the main entry."""

    placement: Placement
    memory: Memory
    traffic: list[Transfer]
    timing: Timing
    micro_batches: int
    """How many pass through the pipeline between filling and draining, or 0 without one."""


def estimate(program: Program, system: System | None = None, ranks: int = 1, architecture: str = "ipu2") -> Estimate:
    """Without a `system`, the job is placed on one of that architecture which is large enough."""
    schedule = device_schedule(program)
    ipus = schedule.ipus
    system = system or default_system(program.replicas * replica_stride(ipus), architecture)
    placement = Placement(system, program.replicas, ipus, ranks)
    transfers = {step: sent for step, _ in schedule.main.walk() if (sent := transfer_of(step, placement))}
    return Estimate(
        placement,
        measure_memory(schedule, program),
        measure_traffic(schedule, transfers),
        measure_time(schedule, transfers, system.chip, program.execution.io_tiles),
        next((block.count for block in schedule.main.nested() if block.pipelined), 0),
    )


def device_schedule(program: Program) -> Schedule:
    """Spell out, as steps and buffers, all that the Program only marks because it changes no value."""
    schedule, execution = assign_buffers(program), program.execution
    pipeline = find_pipeline(schedule.main) if execution.pipeline_stages else None
    for block in schedule.main.nested():
        is_micro_batch = any(step.site.part == "backward" for step in block.steps)
        if is_micro_batch and execution.accumulation > 1:
            accumulate_early(block)
        if block is pipeline or (is_micro_batch and execution.phases):
            sort_by_stage_and_phase(block)
        recompute(block)
    if pipeline:
        pipeline.pipelined = True
        add_stashes(pipeline)
    if execution.accumulator_shards:
        scatter_into_accumulators(schedule.main)
    if execution.phases:
        gather_in_each_phase(schedule.main)
    stream_off_chip(schedule)
    return schedule
