"""IPUs, the systems that are built from them, and where a job's replicas lie in one."""

from ipusim.devices.allocation import Placement, replica_stride
from ipusim.devices.chips import ARCHITECTURES, BOW, C600, MK1, MK2, SOURCES, Chip, Link
from ipusim.devices.descriptions import describe_system, described_system
from ipusim.devices.systems import System, UnsuitableSystem, default_system, find_system
