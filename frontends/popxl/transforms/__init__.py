"""Transforms of graphs."""

from popxl.transforms.autodiff import GradGraphInfo, autodiff
