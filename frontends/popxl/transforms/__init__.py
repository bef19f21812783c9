"""Transforms of graphs."""

from popxl.transforms.autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo, autodiff
from popxl.transforms.scheduling import decompose_sum, io_tile_exchange, merge_exchange
