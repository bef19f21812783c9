"""What a Program would need on a system of IPUs, worked out from its types and sites without running it.

The main entry is rewritten into the steps that a device would take (`device_schedule`). Bytes and FLOPs are then
counted. A lower bound on the time follows from peak rates, and an expected time from a calibrated model of the chip.
Code, tile imbalance and exchange buffers are not modelled.
"""

from ipusim.cost.estimate import Estimate, device_schedule, estimate
from ipusim.cost.memory import Memory, measure_memory, most_bytes
from ipusim.cost.rates import CALIBRATION, Calibration
