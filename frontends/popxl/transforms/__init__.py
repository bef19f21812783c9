"""Transforms of graphs."""

from popxl.transforms.autodiff import ExpectedConnection as ExpectedConnection
from popxl.transforms.autodiff import ExpectedConnectionType as ExpectedConnectionType
from popxl.transforms.autodiff import GradGraphInfo as GradGraphInfo
from popxl.transforms.autodiff import autodiff as autodiff
from popxl.transforms.scheduling import decompose_sum as decompose_sum
from popxl.transforms.scheduling import io_tile_exchange as io_tile_exchange
from popxl.transforms.scheduling import merge_exchange as merge_exchange
