"""The seconds that one step takes: at least, from peak rates, and as expected, from a calibrated model of the chip."""

from __future__ import annotations

from dataclasses import dataclass

from ipusim.cost.steps import DeviceStep
from ipusim.cost.traffic import Transfer
from ipusim.devices import Chip

Cost = dict[str, float]
"""Seconds, by what they are spent on."""

FIXED = "fixed costs"


@dataclass(frozen=True)
class Calibration:
    """The fitted constants of the expected time. The three slowdowns multiply times that follow from nominal rates."""

    product_slowdown: float
    """For the matrix units' work on a product, and the exchange between tiles that feeds them."""
    vector_slowdown: float
    """For all other arithmetic."""
    link_slowdown: float
    """For bytes that leave an IPU, on any kind of link."""
    op_cycles: float
    """To synchronise the tiles and start an op."""
    transfer_seconds: float
    """To start a transfer to or from the host or streaming memory."""
    run_seconds: float
    """For the host to start a run and see it end."""


CALIBRATION = Calibration(1.51, 3.29, 1.28, 906, 36.8e-6, 648e-6)
"""Fitted to published throughputs by `python -m benchmarks.step_times`."""


@dataclass(frozen=True)
class Rates:
    """Prices steps on a chip of which `io_tiles` do not compute."""

    chip: Chip
    io_tiles: int = 0

    @property
    def tiles(self) -> int:
        """The number of tiles that compute."""
        return max(self.chip.tiles - self.io_tiles, 1)

    def least(self, step: DeviceStep, transfer: Transfer | None) -> Cost:
        """Return the step's time at the peak rate of the one resource that limits it."""
        chip = self.chip
        if transfer:
            latency = transfer.hops * chip.hop_seconds / max(len(transfer.links), 1)
            return {link: float(sent) / chip.link_rates[link] + latency for link, sent in transfer.links.items()}
        if step.operand is None:
            return {}
        compute, memory = step.flops / chip.flop_rate(step.operand.dtype), step.memory_traffic / chip.memory_rate
        scale = chip.tiles / self.tiles
        return {"compute": compute * scale} if compute >= memory else {"tile memory": memory * scale}

    def expected(self, step: DeviceStep, transfer: Transfer | None, fit: Calibration) -> Cost:
        """Return the step's expected time, which is never below `least` if no slowdown is below 1."""
        chip, least = self.chip, self.least(step, transfer)
        start = fit.op_cycles / chip.clock_hz
        if transfer:
            extra = fit.link_slowdown - 1
            for link, sent in transfer.links.items():
                least[link] += extra * float(sent) / chip.link_rates[link]
            return {**least, FIXED: fit.transfer_seconds if transfer.category in ("host", "remote") else start}
        if step.operand is None:
            return {}
        at_peak = sum(least.values())
        if not step.writes or max(step.operand.size, step.writes[0].type.size) <= 1:
            return {"other ops": at_peak}  # A part of a fused op, or the arithmetic on its scalar factors.
        dtype, scale = step.operand.dtype, chip.tiles / self.tiles
        on_vector_units = max(step.flops / chip.vector_rate(dtype) * scale, at_peak)
        if not step.product:
            return {"other ops": fit.vector_slowdown * on_vector_units, FIXED: start}
        # A product that would leave most of a matrix unit empty, as a depthwise convolution does, runs without it.
        on_matrix_units = step.flops / chip.flop_rate(dtype) * step.product.padding * scale
        arithmetic = fit.product_slowdown * max(min(on_matrix_units, on_vector_units), at_peak)
        exchange = fit.product_slowdown * step.product.exchanged_bytes(self.tiles) / chip.exchange_rate * scale
        return {"products": arithmetic, "exchange": exchange, FIXED: start}
