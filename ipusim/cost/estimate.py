"""The whole cost model, from a Program to its figures."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from ipusim.cost.buffers import assign_buffers
from ipusim.cost.memory import Memory, measure_memory
from ipusim.cost.ordering import (
    accumulate_early,
    accumulate_terms_apart,
    add_stashes,
    find_pipeline,
    sort_by_stage_and_phase,
)
from ipusim.cost.rates import CALIBRATION, Calibration, Rates
from ipusim.cost.recomputing import recompute
from ipusim.cost.residence import gather_in_each_phase, scatter_into_accumulators, stream_off_chip
from ipusim.cost.roles import infer_roles
from ipusim.cost.steps import DeviceStep, Schedule
from ipusim.cost.timing import Timing, expect_time, measure_time
from ipusim.cost.traffic import Transfer, measure_traffic, transfer_of
from ipusim.devices import Placement, System, default_system, replica_stride
from ipusim.garbage import collector_paused
from ipusim.program import Program

Change = Callable[[Schedule], None]
"""Edits a schedule's marks, to see what another setting would cost."""


@dataclass(frozen=True)
class Estimate:
    """What one replica needs for one run of the main entry."""

    placement: Placement
    memory: Memory
    micro_batches: int
    """How many pass through the pipeline between filling and draining, or 0 without one."""
    schedule: Schedule
    transfers: Mapping[DeviceStep, Transfer]
    rates: Rates

    @cached_property
    def traffic(self) -> list[Transfer]:
        """The transfers of a run, largest first."""
        return measure_traffic(self.schedule, self.transfers)

    @cached_property
    def timing(self) -> Timing:
        """The lower bound."""
        return measure_time(self.schedule, self.transfers, self.rates)

    @cached_property
    def expected(self) -> Timing:
        """The expected time, with the constants that were fitted to published measurements."""
        return self.expected_with(CALIBRATION)

    def expected_with(self, calibration: Calibration) -> Timing:
        """Return the expected time under other constants."""
        return expect_time(self.schedule, self.transfers, self.rates, calibration)


@collector_paused()
def estimate(
    program: Program,
    system: System | None = None,
    ranks: int = 1,
    architecture: str = "ipu2",
    change: Change | None = None,
) -> Estimate:
    """Work out the program's memory, traffic and time on `system`, or else on one of `architecture` that it fits in."""
    schedule = device_schedule(program, change)
    ipus = schedule.ipus
    system = system or default_system(program.replicas * replica_stride(ipus), architecture)
    placement = Placement(system, program.replicas, ipus, ranks)
    transfers = {step: sent for step, _ in schedule.main.walk() if (sent := transfer_of(step, placement))}
    rates = Rates(system.chip, program.execution.io_tiles)
    return Estimate(
        placement,
        measure_memory(schedule),
        next((block.count for block in schedule.main.nested() if block.pipelined), 0),
        schedule,
        transfers,
        rates,
    )


@collector_paused()
def device_schedule(program: Program, change: Change | None = None) -> Schedule:
    """Return the steps that a device would take.

    Recomputation, stashes, sharded accumulators and off-chip tensors change no value, so the Program only marks them.
    Here they become steps and buffers, after `change` has edited those marks.
    """
    schedule, execution = assign_buffers(program), program.execution
    if not any(step.site.part == "update" for step, _ in schedule.main.walk()):
        infer_roles(schedule, program)
    pipeline = find_pipeline(schedule.main) if execution.pipeline_stages else None
    if pipeline:
        pipeline.pipelined = True
    if change:
        change(schedule)
    for block in schedule.main.nested():
        is_micro_batch = any(step.site.part == "backward" for step in block.steps)
        if is_micro_batch and execution.accumulation > 1:
            accumulate_early(block)
        if block is pipeline or (is_micro_batch and execution.phases):
            sort_by_stage_and_phase(block)
        recompute(block)
    if pipeline:
        accumulate_terms_apart(pipeline)
        add_stashes(pipeline)
    if execution.accumulator_shards:
        scatter_into_accumulators(schedule.main)
    if execution.phases:
        gather_in_each_phase(schedule.main)
    stream_off_chip(schedule)
    return schedule
